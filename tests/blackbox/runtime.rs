//! Pod labels from the container runtime, where kubelet gives none.

mod simulator;

use std::fs;
use std::os::unix::fs::symlink;

use npu_kubelet::Server;

use self::simulator::{Api, Container, Runtime};
use crate::node::*;
use crate::page::Page;
use crate::repair::{QUICK, resets, waits_because};

const AUTO: &str = "--runtime-sockets=auto";
const CONTAINERD: &str = "/run/containerd/containerd.sock";
const SEVERAL: &str = "not_displayed_for_multi_pod";

/// A runtime with one container that has no chip, as every node has.
fn containerd(node: &Node) -> (Runtime, Server) {
    let runtime = Runtime::default();
    runtime.add(Container { pod: "proxy", ..Container::default() });
    let server = runtime.serve(node, CONTAINERD, Api::Containerd);
    (runtime, server)
}

fn without_kubelet() -> Node {
    let node = Node::bare(machine_file(SERVER));
    node.remove_tool();
    node
}

/// Whether the first chips have these pods in their labels, and the others none.
fn has_pods(page: &Page, pods: &[&str]) -> bool {
    (0..8).all(|chip| {
        let pod = pods.get(chip).copied().unwrap_or_default();
        let series = page.find("npu_chip_info_temperature", &[("id", &chip.to_string())]);
        series.is_some_and(|series| series.labels.get("pod_name").map_or("", |name| name) == pod)
    })
}

async fn shows(node: &Node, pods: &[&str]) -> Page {
    node.metrics_when(&format!("the pods {pods:?}"), |page| has_pods(page, pods)).await
}

async fn more_listings(runtime: &Runtime, count: usize) {
    let goal = runtime.records().listings + count;
    eventually("more listings", async || (runtime.records().listings >= goal).then_some(())).await;
}

fn put_in_container(node: &Node, pid: u32, id: &str) {
    let cgroup = node.host_path(&format!("/proc/{pid}/cgroup"));
    fs::create_dir_all(cgroup.parent().unwrap()).unwrap();
    fs::write(cgroup, format!("0::/kubepods/{id}\n")).unwrap();
}

#[tokio::test]
async fn the_exporter_has_the_container_series_with_only_the_runtimes_socket() {
    let mut node = without_kubelet();
    // Kubelet makes a directory for each socket that the vendor's pod mounts and the host lacks.
    fs::create_dir_all(node.host_path("/var/run/dockershim.sock")).unwrap();
    let (runtime, _server) = containerd(&node);
    let id = runtime.add(Container::with_node("train", 0));
    runtime.add(Container::with_variable("infer", "1-2"));
    node.mock("add-process 0 4242").await;

    symlink(BINARY, node.path("npu-exporter")).unwrap();
    let mut exporter = node.wrapped(node.path("npu-exporter").to_str().unwrap());
    exporter.args(["-ip=127.0.0.1", "-port=0", "-containerMode=docker"]);
    node.agent = Some(node.spawn(&mut exporter));
    let address = eventually("the exporter's address", async || {
        Some(node.log().split_once(" http=")?.1.split_once('\n')?.0.to_owned())
    });
    let address = address.await;

    let pod = [("namespace", "team"), ("pod_name", "train"), ("container_name", "main")];
    let info = [("npuID", "0"), ("containerID", &id), ("containerName", "team_train_main")];
    let process = [("process_id", "4242"), ("container_id", &id), ("pod_name", "train")];
    let names =
        ["container_npu_utilization", "container_npu_used_memory", "container_npu_total_memory"];
    eventually("the container series", async || {
        let (status, body) = get(&address, "/metrics").await;
        let page = (status == 200).then(|| Page::parse(&body))?;
        page.find("npu_container_info", &info)?;
        page.find("npu_chip_info_process_info", &process)?;
        let has_all = names.iter().all(|name| page.find(name, &pod).is_some());
        (has_all && has_pods(&page, &["train", "infer", "infer"])).then_some(())
    })
    .await;
    assert!(!get(&address, "/").await.1.contains("pods are"));
}

#[tokio::test]
async fn docker_and_isula_are_found_beside_a_containerd_that_kubelet_does_not_use() {
    let docker = [
        ("/var/run/dockershim.sock", Api::Dockershim),
        ("/var/run/docker/containerd/containerd.sock", Api::DockersContainerd),
    ];
    for sockets in [&docker[..], &[("/run/isulad.sock", Api::Isula)]] {
        let mut node = without_kubelet();
        let _unused = Runtime::default().serve(&node, "/unused.sock", Api::Containerd);
        let runtime = Runtime::default();
        runtime.add(Container::with_node("train", 0));
        runtime.add(Container::with_variable("infer", "Ascend910-1"));
        runtime.add(Container { privileged: true, ..Container::with_node("plugin", 2) });
        let servers = sockets.iter().map(|&(path, api)| runtime.serve(&node, path, api));
        let _servers: Vec<_> = servers.collect();
        node.start(&["--runtime-sockets=unix:///unused.sock,auto"]);
        shows(&node, &["train", "infer"]).await;
    }
}

#[tokio::test]
async fn only_running_containers_count_and_a_device_node_beats_the_variable_unless_privileged() {
    let mut node = without_kubelet();
    let (runtime, _server) = containerd(&node);
    for container in [
        Container { variable: Some("0-7"), ..Container::with_node("train", 0) },
        Container::with_variable("claims-a-busy-chip", "0"),
        Container::with_variable("first", "1"),
        Container::with_variable("second", "1,99"),
        Container { privileged: true, variable: Some("2"), ..Container::with_node("job", 3) },
        Container { exited: true, ..Container::with_node("done", 4) },
        Container::with_variable("garbled", "5,x"),
        Container::with_node("no\"name\n", 6),
        Container { broken: true, ..Container::with_node("broken", 7) },
    ] {
        runtime.add(container);
    }
    node.start(&[AUTO]);
    shows(&node, &["train", SEVERAL, "job"]).await;
    node.problem("does not give the devices of some containers").await;

    runtime.records().containers.values_mut().for_each(|container| container.broken = false);
    shows(&node, &["train", SEVERAL, "job", "", "", "", "", "broken"]).await;
}

#[tokio::test]
async fn each_container_is_inspected_once_and_labels_follow_the_runtime_through_an_outage() {
    let mut node = without_kubelet();
    node.start(&[AUTO]);
    node.problem("no path in runtime-sockets has a socket").await;
    let (runtime, server) = containerd(&node);
    let id = runtime.add(Container::with_node("old", 0));
    shows(&node, &["old"]).await;
    more_listings(&runtime, 3).await;
    assert_eq!(runtime.records().inspections, 2);

    drop(server);
    shows(&node, &[]).await;
    runtime.records().containers.remove(&id);
    runtime.add(Container::with_node("new", 1));
    let _server = runtime.serve(&node, CONTAINERD, Api::Containerd);
    shows(&node, &["", "new"]).await;
    assert_eq!(runtime.records().inspections, 3);
    assert!(!node.status().await["problems"].to_string().contains("cannot ask"));
}

#[tokio::test]
async fn the_runtime_is_asked_only_while_kubelet_does_not_explain_a_chip() {
    let mut node = Node::new(SERVER);
    let (runtime, _server) = containerd(&node);
    node.kubelet.record("job", ASCEND910, vec!["Ascend910-0".into()]);
    node.kubelet.record("other", "example.com/nic", vec!["nic-0".into()]);
    runtime.add(Container::with_variable("liar", "0"));
    node.start(&[AUTO]);
    shows(&node, &["job"]).await;
    node.polls(15).await;
    assert_eq!(runtime.records().listings, 0);

    // HAMi's plugin: a resource for each model, ids after the die, and chips in the variable.
    let mut ids = Vec::new();
    for (pod, slot) in [("small", 0), ("large", 1)] {
        let id = format!("E0766E64-20C0E5F1-27941064-AED8030A-F3003019-{slot}");
        node.kubelet.record(pod, "huawei.com/Ascend910B3", vec![id]);
        ids.push(runtime.add(Container::with_variable(pod, "1")));
    }
    let page = shows(&node, &["job", SEVERAL]).await;
    let large = [("npuID", "1"), ("pod_name", "large"), ("containerID", &ids[1])];
    assert!(page.find("npu_container_info", &large).is_some());
    node.mock("add-process 1 4242").await;
    put_in_container(&node, 4242, &ids[1]);
    let process = [("process_id", "4242"), ("pod_name", "large")];
    node.metrics_when("the process's pod", |page| {
        page.find("npu_chip_info_process_info", &process).is_some()
    })
    .await;

    node.mock("end-process 1").await;
    node.kubelet.remove("small");
    node.kubelet.remove("large");
    runtime.records().containers.retain(|id, _| !ids.contains(id));
    shows(&node, &["job"]).await;
    eventually("no more listings", async || {
        let before = runtime.records().listings;
        node.polls(15).await;
        (runtime.records().listings == before).then_some(())
    })
    .await;

    // This pod has asked kubelet for nothing, so only its process gives it away.
    runtime.add(Container::with_variable("uninvited", "1"));
    node.mock("add-process 1 4243").await;
    shows(&node, &["job", "uninvited"]).await;
    node.mock("end-process 1").await;
    node.metrics_when("its end", |page| {
        page.chip("npu_chip_info_process_info_num", 1) == Some(0.0)
    })
    .await;
    more_listings(&runtime, 2).await;
    shows(&node, &["job", "uninvited"]).await;
}

#[tokio::test]
async fn a_vnpu_is_shown_with_its_container() {
    let mut node = Node::bare(machine_file("atlas-300i-pro"));
    node.mock("make-vnpu 0 vir02").await;
    let (runtime, _server) = containerd(&node);
    runtime.add(Container::with_variable("infer", "100"));
    node.start(&[AUTO]);
    let labels = [("v_dev_id", "100"), ("pod_name", "infer")];
    node.metrics_when("the vNPU", |page| page.find("vnpu_pod_total_memory", &labels).is_some())
        .await;
}

#[tokio::test]
async fn the_runtime_is_not_asked_by_default_and_its_answer_allows_no_reset() {
    let mut node = without_kubelet();
    let (runtime, _server) = containerd(&node);
    runtime.add(Container::with_node("train", 0));
    node.start(&[]);
    node.problem("pods are not shown").await;
    node.polls(15).await;
    assert_eq!(runtime.records().listings, 0);
    node.stop(nix::sys::signal::Signal::SIGTERM).await;

    node.start(&[AUTO, QUICK[0], QUICK[1]]);
    shows(&node, &["train"]).await;
    runtime.records().containers.retain(|_, container| container.pod != "train");
    let page = shows(&node, &[]).await;
    assert_eq!(page.node("npu_agent_attribution_up"), Some(0.0));
    node.problem("pods are known only from the container runtime").await;
    node.mock("raise 3 80E18000").await;
    waits_because(&node, 3, "has no current list of pods").await;
    assert_eq!(resets(&node).len(), 0);
}
