//! The series that the alert rules read, and the Events for reasons that only report.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::api_server::ApiServer;
use crate::node::*;
use crate::page::Page;

const PRESENT: &str = "npu_agent_ascend_present";

/// Each as its chip's number, its code, its pod, whether it was cordoned, and its value.
fn recent_faults(page: &Page) -> Vec<String> {
    let all = page.0.iter().filter(|series| series.name == "npu_agent_chip_recent_fault_pods");
    all.map(|series| {
        assert_ne!(series.labels["meaning"], "");
        let labels = ["id", "code", "pod_name", "cordoned"].map(|name| &series.labels[name][..]);
        format!("{} {}", labels.join(" "), series.value)
    })
    .collect()
}

async fn hold(node: &Node, pod: &str, chip: usize) {
    node.kubelet.record(pod, ASCEND910, vec![format!("Ascend910-{chip}")]);
    node.status_when("the pod", |status| status["chips"][chip]["pods"][0].is_object()).await;
}

#[tokio::test]
async fn a_short_fault_stays_with_its_pod_after_both_have_gone_and_a_restart_does_not_repeat_it() {
    let mut node = Node::running(SERVER, &[]).await;
    hold(&node, "job", 0).await;
    hold(&node, "draining", 2).await;
    hold(&node, "once", 3).await;
    node.succeed("cordon 2").await;
    node.mock("raise 3 80E18402 --once").await;
    for chip in 0..3 {
        node.blip(chip, "80E18402").await;
    }
    node.kubelet.remove("job");
    node.status_when("no pod", |status| status["chips"][0]["pods"][0].is_null()).await;
    let expected = [
        "0 80E18402 job false 1",
        "1 80E18402  false 0",
        "2 80E18402 draining true 1",
        "3 80E18402 once false 1",
    ];
    assert_eq!(recent_faults(&node.metrics().await), expected);

    node.reasons(2, &["cordon"]).await;
    node.stop(Signal::SIGTERM).await;
    node.start(&[]);
    node.ready().await;
    assert_eq!(recent_faults(&node.metrics().await), [""; 0]);
}

#[tokio::test]
async fn a_busy_chip_that_needs_a_reset_awaits_it() {
    const AWAITS: &str = "npu_agent_chip_awaits_reset";
    let node = Node::running(SERVER, &["--hot-reset"]).await;
    hold(&node, "job", 1).await;
    node.mock("raise 1 80E18005").await;
    let page = node.metrics_when("the wait", |page| page.chip(AWAITS, 1) == Some(1.0)).await;
    assert_eq!(page.chip(AWAITS, 0), Some(0.0));
}

/// Starts an agent whose library does not load, and which has never seen a chip.
async fn without_a_driver(mut node: Node) -> Page {
    let library = node.host_path("/usr/local/Ascend/driver/lib64/driver/libdcmi.so");
    fs::remove_file(&library).unwrap();
    fs::write(library, "x".repeat(4096)).unwrap();
    node.start(&[]);
    node.status_when("the agent", |_| true).await;
    node.not_ready("libdcmi.so").await;
    node.metrics().await
}

#[tokio::test]
async fn devices_count_as_present_without_a_driver_and_a_library_alone_does_not() {
    assert_eq!(without_a_driver(Node::new(SERVER)).await.node(PRESENT), Some(1.0));

    let node = Node::new(SERVER);
    fs::remove_dir_all(node.host_path("/dev")).unwrap();
    let _ = fs::remove_dir_all(node.host_path("/sys/bus/pci/devices"));
    assert_eq!(without_a_driver(node).await.node(PRESENT), Some(0.0));
}

#[tokio::test]
async fn a_harmless_code_has_one_event_however_it_flaps_and_degradation_reaches_the_pod() {
    let mut node = Node::new(SERVER);
    let api = ApiServer::serve(&node).await;
    let metadata = json!({"namespace": "default", "name": "job", "uid": "job-uid"});
    api.change_pod("ADDED", "job", |pod| *pod = json!({"metadata": metadata}));
    node.start(&["--node-name=node"]);
    hold(&node, "job", 0).await;
    for _ in 0..3 {
        node.blip(0, "80818200").await;
    }
    node.mock("retire-pages 0 20").await;

    let brief = |event: &Value| {
        let kind = event["message"].as_str()?.split(": ").nth(1)?;
        Some(json!([event.get("involvedObject")?["uid"], event["reason"], kind]))
    };
    let events = eventually("the pod's Event", async || {
        let events: Value = api.objects().written.iter().filter_map(brief).collect();
        events.to_string().contains("job-uid").then_some(events)
    })
    .await;
    let expected = json!([
        ["node", "NPUReported", "fault 80818200 (NotHandleFault)"],
        ["node", "NPUReported", "memory-wear"],
        ["job-uid", "NPUReported", "memory-wear"],
    ]);
    assert_eq!(events, expected);
    let page = node.metrics().await;
    assert!(
        page.find("npu_agent_chip_degraded", &[("id", "0"), ("kind", "memory-wear")]).is_some()
    );
}
