//! A host with no Kubernetes, and a node with no NPUs.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::node::*;

const UNIT: &str = include_str!("../../deploy/npu-agent.service");
const QUICK: [&str; 3] = ["--hot-reset", "--reset-idle=200ms", "--process-grace=10ms"];

fn host() -> Node {
    let mut node = Node::bare(machine_file(SERVER));
    let (_, line) = UNIT.split_once("/npu-agent run ").unwrap();
    let flags: Vec<_> = line.lines().next().unwrap().split(' ').chain(QUICK).collect();
    node.start(&flags);
    node
}

async fn reset_waits(node: &Node, words: &str) {
    node.status_when(words, |status| status["chips"][3]["reasons"].to_string().contains(words))
        .await;
    node.polls(20).await;
    assert_eq!(node.machine.state().unwrap().resets, []);
}

async fn is_reset(node: &Node) {
    eventually("a reset", async || node.machine.state().unwrap().resets.pop()).await;
    node.reasons(3, &[]).await;
}

#[tokio::test]
async fn the_service_is_ready_with_no_kubelet_and_resets_once_processes_have_ended() {
    let node = host();
    node.ready().await;
    node.mock("boot-time 100ms").await;
    node.mock("add-process 1 4242").await;
    let runs = |status: &Value| status["chips"][1]["readings"]["pids"] == json!([4242]);
    node.status_when("the process", runs).await;
    node.polls(5).await;
    let status = node.status().await;
    assert_eq!((&status["problems"], &status["chips"][1]["reasons"]), (&json!([]), &json!([])));
    assert_eq!(node.metrics().await.node("machine_npu_nums"), Some(8.0));

    node.mock("raise 3 80E18000").await;
    reset_waits(&node, "runs process 4242").await;
    node.mock("end-process 1").await;
    is_reset(&node).await;
}

#[tokio::test]
async fn a_kubelet_that_is_merely_down_blocks_resets() {
    let node = host();
    let checkpoint = node.path("plugins/kubelet_internal_checkpoint");
    fs::create_dir_all(node.path("plugins")).unwrap();
    fs::write(&checkpoint, "").unwrap();
    node.status_when("the trace", |status| status["problems"].to_string().contains("checkpoint"))
        .await;
    node.mock("boot-time 100ms").await;
    node.mock("raise 3 80E18000").await;
    reset_waits(&node, "no current list of pods").await;
    fs::remove_file(checkpoint).unwrap();
    is_reset(&node).await;
}

fn add_pci_device(node: &Node, slot: u32, vendor: &str, device: &str) {
    let folder = node.host_path(&format!("sys/bus/pci/devices/0000:{slot:02x}:00.0"));
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("vendor"), format!("{vendor}\n")).unwrap();
    fs::write(folder.join("device"), format!("{device}\n")).unwrap();
}

/// A Kunpeng server. The Ascend server's files wait in `aside`.
fn without_npus() -> Node {
    let node = Node::new(SERVER);
    fs::rename(node.machine.host_root(), node.path("aside")).unwrap();
    add_pci_device(&node, 1, "0x19e5", "0xa250");
    add_pci_device(&node, 2, "0x8086", "0xd131");
    node
}

#[tokio::test]
async fn a_node_without_npus_idles_until_hardware_and_then_a_driver_appear() {
    let mut node = without_npus();
    node.start(&["--node-name=node"]);
    node.ready().await;
    assert!(node.succeed("status").await.contains("no Ascend device and no driver"));
    let page = node.metrics().await;
    assert_eq!(page.node("npu_agent_ready"), Some(0.0));
    assert_eq!(page.node("npu_agent_api_errors_total"), Some(0.0));
    assert!(node.probes().is_empty() && !node.log().contains("WARN"));

    add_pci_device(&node, 3, "0x19e5", "0xd802");
    node.not_ready("libdcmi.so").await;
    assert_eq!(node.status().await["idle"], false);
    for folder in ["dev", "usr"] {
        fs::rename(node.path("aside").join(folder), node.host_path(folder)).unwrap();
    }
    node.unhealthy(&[]).await;
    assert_eq!(node.log().matches("idling").count(), 1);
}

#[tokio::test]
async fn a_driver_that_was_asked_for_or_a_host_that_is_not_there_is_never_idleness() {
    let mut node = without_npus();
    for flag in ["--backend=ascend", "--driver-library=./libdcmi.so", "--host-root=./mistyped"] {
        node.start(&[flag]);
        node.not_ready("libdcmi.so").await;
        node.stop(Signal::SIGTERM).await;
    }
}

#[tokio::test]
async fn the_service_keeps_the_cdi_spec() {
    let mut node = Node::bare(machine_file(SERVER));
    node.start(&["--kubelet=false", "--inject=cdi", "--cdi-dir=cdi"]);
    let path = node.path("cdi/npu-agent-huawei.com-Ascend910.json");
    let spec = eventually("the spec", async || fs::read_to_string(&path).ok()).await;
    assert!(spec.contains("/dev/davinci7"), "{spec}");
}
