//! A withheld chip's ids stay Healthy at kubelet while a pod runs on them, and no longer.

use nix::sys::signal::Signal;
use npu_hal_mock::PciBus;
use npu_kubelet::device_plugin::{
    AllocateRequest, ContainerAllocateRequest, ContainerPreferredAllocationRequest,
    PreferredAllocationRequest,
};
use serde_json::{Value, json};

use crate::node::*;
use crate::vnpu::volcano::Volcano;
use crate::vnpu::{ASCEND310P, CARDS};

async fn start(node: &mut Node, flags: &[&str]) -> Volcano {
    let volcano = Volcano::serve(node).await;
    node.start(&[&["--node-name=node"], flags].concat());
    volcano
}

async fn is_held(node: &Node, chip: usize) {
    node.status_when("the pod", |status| status["chips"][chip]["pods"][0].is_object()).await;
}

/// Returns once the agent has told the API server that the node has this many ids.
async fn lowered(volcano: &Volcano, resource: &str, count: usize) {
    let patch = json!({"status": {"allocatable": {resource: count.to_string()}}});
    let is_written = async || volcano.0.objects().written.contains(&patch).then_some(());
    eventually(&patch.to_string(), is_written).await;
}

/// A pod of `size` ids lands on the first chip, which is cordoned, and is then deleted. `counts` are
/// the healthy ids before the cordon, after it, and in the pod's grace period.
async fn pod_on_a_cordoned_chip(
    mut node: Node,
    flags: &[&str],
    (resource, size): (&str, usize),
    annotations: Value,
    counts: [usize; 3],
) {
    let volcano = start(&mut node, flags).await;
    node.offers(resource, counts[0]).await;
    volcano.admit(&node, "job", (resource, size), annotations).await.unwrap();
    is_held(&node, 0).await;
    // The second chip is idle, so its cordon shows when kubelet has been told of the first.
    for chip in &node.status().await["chips"].as_array().unwrap()[..2] {
        node.succeed(&format!("cordon {}", chip["id"].as_str().unwrap())).await;
    }
    let healthy = node.offers(resource, counts[1]).await;
    let pods = node.kubelet.view().borrow().pods.clone();
    let held = &pods.last().unwrap().containers[0].devices[0].device_ids;
    assert!(held.iter().all(|id| healthy.contains(id)), "{held:?} and {healthy:?}");

    volcano.begin_to_delete("job");
    let healthy = node.offers(resource, counts[2]).await;
    assert!(held.iter().all(|id| !healthy.contains(id)), "{held:?} and {healthy:?}");
    lowered(&volcano, resource, counts[2]).await;
}

#[tokio::test]
async fn whole_chips_with_and_without_volcano() {
    for flags in [&[][..], &["--volcano"]] {
        let chosen = json!({ASCEND910: "Ascend910-0"});
        pod_on_a_cordoned_chip(Node::new(SERVER), flags, (ASCEND910, 1), chosen, [8, 7, 6]).await;
    }
}

#[tokio::test]
async fn shares() {
    let (node, flags) = (Node::new("atlas-300v"), ["--share-count=3"]);
    pod_on_a_cordoned_chip(node, &flags, (ASCEND310P, 2), json!({}), [6, 2, 0]).await;
}

#[tokio::test]
async fn soft_shares() {
    let node = Node::new(SERVER);
    let folder = format!("--soft-share-dir={}", node.path("soft").display());
    let quota = json!({
        ASCEND910: "Ascend910-0",
        "huawei.com/scheduler.softShareDev.aicoreQuota": "30",
        "huawei.com/scheduler.softShareDev.hbmQuota": "1024",
        "huawei.com/scheduler.softShareDev.policy": "elastic",
    });
    let flags = ["--volcano", "--share-count=100", &folder];
    pod_on_a_cordoned_chip(node, &flags, (ASCEND910, 30), quota, [800, 630, 600]).await;
}

#[tokio::test]
async fn cores() {
    const CORES: &str = "huawei.com/npu-core";
    let (flags, chosen) = (["--volcano", "--dynamic-vnpu"], json!({CORES: "0-vir02"}));
    pod_on_a_cordoned_chip(Node::new(CARDS), &flags, (CORES, 2), chosen, [32, 18, 16]).await;
}

#[tokio::test]
async fn static_vnpus_with_and_without_volcano() {
    for flags in [&[][..], &["--volcano"]] {
        let node = Node::new(CARDS);
        for _ in 0..3 {
            node.mock("make-vnpu 0 vir02").await;
        }
        let request = ("huawei.com/Ascend310P-2c", 1);
        pod_on_a_cordoned_chip(node, flags, request, json!({}), [3, 1, 0]).await;
    }
}

#[tokio::test]
async fn pci_devices() {
    const FPGA: &str = "example.com/fpga";
    let node = Node::new(SERVER);
    let rule = json!({
        "resource": FPGA, "vendor": "10ee", "device": "6a90", "nodes": ["drm/renderD*"],
    });
    let rules = json!({"pci": [rule]});
    std::fs::write(node.path("rules.yaml"), rules.to_string()).unwrap();
    let bus = PciBus::new(node.machine.host_root()).unwrap();
    for index in 0..3 {
        let card = bus.plug(&format!("0000:00:00.{index}"), [0x10ee, 0x6a90, 0x10ee, 0x4351]);
        card.unwrap().bind("xocl", 128 + index).unwrap();
    }
    let flags = ["--config=rules.yaml", "--backend=pci"];
    pod_on_a_cordoned_chip(node, &flags, (FPGA, 1), json!({}), [3, 2, 1]).await;
}

#[tokio::test]
async fn the_first_sign_of_a_pods_end_makes_its_id_unhealthy_and_so_does_a_grave_fault() {
    let mut node = Node::new(SERVER);
    let volcano = start(&mut node, &[]).await;
    node.unhealthy(&[]).await;
    for chip in 0..7 {
        volcano.admit(&node, &format!("job-{chip}"), (ASCEND910, 1), json!({})).await.unwrap();
        is_held(&node, chip).await;
        node.succeed(&format!("cordon {chip}")).await;
    }
    let exit = |pod: &str, policy: &str| {
        volcano.0.change_pod("MODIFIED", pod, |pod| {
            pod["spec"]["restartPolicy"] = json!(policy);
            pod["status"]["containerStatuses"] =
                json!([{"state": {"terminated": {"exitCode": 1}}}]);
        });
    };
    // This container will be started again.
    exit("job-6", "OnFailure");
    volcano.enter("job-0", "Failed");
    node.unhealthy(&[0]).await;
    exit("job-1", "Never");
    node.unhealthy(&[0, 1]).await;
    volcano.0.change_pod("DELETED", "job-2", |_| {});
    node.unhealthy(&[0, 1, 2]).await;
    node.kubelet.remove("job-3");
    node.unhealthy(&[0, 1, 2, 3]).await;
    node.mock("raise 4 80E18402").await;
    node.unhealthy(&[0, 1, 2, 3, 4]).await;
}

#[tokio::test]
async fn without_an_api_server_a_busy_id_is_healthy_across_a_restart_while_kubelet_lists_it() {
    let mut node = Node::running(SERVER, &[]).await;
    assert_eq!(node.admit("job", 4).await, [0, 1, 2, 3]);
    is_held(&node, 3).await;
    for chip in 0..5 {
        node.succeed(&format!("cordon {chip}")).await;
    }
    node.unhealthy(&[4]).await;
    node.stop(Signal::SIGTERM).await;
    node.start(&[]);
    node.unhealthy(&[4]).await;
    assert_eq!(node.history(), [[4]]);

    // The agent's open connection outlives the socket's file, so both must start again.
    node.stop(Signal::SIGTERM).await;
    std::fs::remove_file(node.path("pods/kubelet.sock")).unwrap();
    node.start(&[]);
    node.unhealthy(&[0, 1, 2, 3, 4]).await;
    node.kubelet.replace_sockets().unwrap();
    node.unhealthy(&[4]).await;
}

#[tokio::test]
async fn kubelet_is_steered_away_from_an_id_that_it_has_freed_first_and_is_refused_it() {
    let vnpus = ["Ascend310P-2c-100-0", "Ascend310P-2c-132-2"];
    for (machine, flags, resource, [withheld, fit]) in [
        (SERVER, &[][..], ASCEND910, ["Ascend910-0", "Ascend910-5"]),
        ("atlas-300v", &["--share-count=3"], ASCEND310P, ["Ascend310P-0-0", "Ascend310P-1-0"]),
        (CARDS, &[], "huawei.com/Ascend310P-2c", vnpus),
    ] {
        let mut node = Node::new(machine);
        if machine == CARDS {
            node.mock("make-vnpu 0 vir02").await;
            node.mock("make-vnpu 2 vir02").await;
        }
        node.kubelet.record("job", resource, vec![withheld.to_owned()]);
        node.start(flags);
        is_held(&node, 0).await;
        node.succeed("cordon 0").await;
        node.kubelet_sees("the id", |view| view.allocatable(resource).contains(&withheld.into()))
            .await;

        let mut plugin = node.kubelet.view().borrow().plugins[resource].client.clone();
        let container_requests = vec![ContainerPreferredAllocationRequest {
            available_device_ids: vec![withheld.into(), fit.into()],
            must_include_device_ids: Vec::new(),
            allocation_size: 1,
        }];
        let request = PreferredAllocationRequest { container_requests };
        let advice = plugin.get_preferred_allocation(request).await.unwrap().into_inner();
        assert_eq!(advice.container_responses[0].device_ids, [fit]);
        let container_requests =
            vec![ContainerAllocateRequest { device_ids: vec![withheld.into()] }];
        let refusal = plugin.allocate(AllocateRequest { container_requests }).await.unwrap_err();
        assert!(refusal.message().contains("is unfit"), "{refusal}");
    }
}
