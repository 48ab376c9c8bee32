//! `status --json`, `/metrics` and the log, on each family of chips and in each mode.

use std::fs;

use npu_hal::PcieError;
use npu_hal_mock::PciBus;
use serde_json::{Value, json};

use super::{facts, fixed_api, golden};
use crate::dra::{Cluster, claim};
use crate::node::*;
use crate::vnpu::volcano::Volcano;

/// Without `pcie=1s` and the like, each test would wait for the slow groups of readings.
const COMMON_FLAGS: [&str; 2] = [
    "--log-format=json",
    "--metric-groups=network=1s,roce=1s,optical=1s,hccs=1s,pcie=1s,sio=1s,ub=1s,vnpu=1s",
];
/// The keys of `status --json` whose values are fixed words.
const FIXED: [&str; 6] = ["backend", "impact", "kind", "level", "mode", "resource"];

fn start(node: &mut Node, flags: &[&str]) {
    node.start(&[&COMMON_FLAGS, flags].concat());
}

async fn running(machine: &str, flags: &[&str]) -> Node {
    let mut node = Node::new(machine);
    start(&mut node, flags);
    node.unhealthy(&NONE).await;
    node
}

/// Gives a pod the first chips, and runs a process on chip 0.
async fn run_job(node: &Node, chips: usize) {
    node.admit("job", chips).await;
    node.mock("add-process 0 4242").await;
    node.status_when("the job", |status| {
        let chip = &status["chips"][0];
        chip["pods"][0].is_object() && chip["readings"]["pids"][0] == 4242
    })
    .await;
}

async fn check_outputs(name: &str, node: &Node) {
    let files = ["status", "metrics", "log"].map(|output| format!("{output}/{name}.txt"));
    tokio::join!(
        golden::check(&files[0], async || facts::of_json(&node.status().await, &FIXED)),
        golden::check(&files[1], async || facts::of_metrics(&node.get("/metrics").await.1)),
        golden::check(&files[2], async || facts::of_log(&node.log())),
    );
    if golden::is_recording() {
        let state: Value =
            serde_json::from_slice(&fs::read(node.path("state/state.json")).unwrap()).unwrap();
        golden::write(&format!("state/{name}.json"), &format!("{state}\n"));
    }
}

#[tokio::test]
async fn a_910b_with_faults_and_holds() {
    let mut node = Node::new(SERVER);
    let metadata = json!({"name": "node", "annotations": {"npu-agent.io/cordon": "7"}});
    let report = json!({"ManuallySeparateNPU": "Ascend910-6"});
    fixed_api::serve(&node, json!({"metadata": metadata}), report).await;
    start(&mut node, &["--node-name=node", "--auto-stowing=false"]);
    node.unhealthy(&[6, 7]).await;
    run_job(&node, 2).await;
    node.succeed("cordon 5 --note fan").await;
    node.blip(4, "80E18402").await;
    node.mock("link 3 down").await;
    node.mock("fail 2 --call temperature").await;
    node.mock("raise 1 80E18402").await;
    check_outputs("910b", &node).await;
}

#[tokio::test]
async fn a_leftover_process_and_a_hung_job() {
    let node = running("atlas-300t-a2", &["--process-grace=500ms", "--poll-interval=20ms"]).await;
    run_job(&node, 1).await;
    node.admit("hung", 1).await;
    node.mock("add-process 1 10 --idle").await;
    let config = r#"{"HangDetection": {"Enabled": true, "Threshold": {"DetectDuration": 1}}}"#;
    fs::write(node.path("hangDetectionConfig.json"), config).unwrap();
    node.kubelet.remove("job");
    node.reasons(0, &["leftover-process"]).await;
    node.reasons(1, &["hang"]).await;
    // Kubelet never lists this one, as for an init container.
    crate::allocation::allocate(&node, &["Ascend910-0"]).await.unwrap();
    check_outputs("processes", &node).await;
}

#[tokio::test]
async fn a_910a_after_a_reset() {
    let node = running("atlas-300t", &["--hot-reset", "--reset-idle=200ms"]).await;
    node.mock("boot-time 100ms").await;
    node.mock("raise 1 80E18000").await;
    crate::repair::outcome(&node, 1, "succeeded").await;
    run_job(&node, 1).await;
    check_outputs("910a", &node).await;
}

#[tokio::test]
async fn an_a3_with_a_switch_fault() {
    let node = running("atlas-9000-a3", &[]).await;
    run_job(&node, 2).await;
    node.mock("raise-switch [0x08520003,na,npu,na] --switch 2 --port 5").await;
    check_outputs("a3", &node).await;
}

#[tokio::test]
async fn a_950_with_a_port_down_and_a_chip_that_is_recovering() {
    let node = running("atlas-950-superpod", &["--recovery-delay=1h"]).await;
    run_job(&node, 1).await;
    node.mock("raise 3 80E18402").await;
    node.unhealthy(&[3]).await;
    node.mock("clear 3").await;
    node.mock("port 2 1/8 down --no-fault").await;
    check_outputs("950", &node).await;
}

#[tokio::test]
async fn a_310_with_host_health() {
    let node = running("atlas-300i", &["--host-health", "--backend=mock"]).await;
    run_job(&node, 1).await;
    node.mock("raise-host 2C000031 --number 4").await;
    check_outputs("host-health", &node).await;
}

#[tokio::test]
async fn a_310p_with_a_static_vnpu() {
    let node = running("atlas-300i-pro", &[]).await;
    run_job(&node, 1).await;
    let resource = "huawei.com/Ascend310P-2c";
    node.mock("make-vnpu 2 vir02").await;
    node.offers(resource, 1).await;
    node.kubelet.admit("small", resource, 1).await.unwrap();
    check_outputs("static-vnpu", &node).await;
}

#[tokio::test]
async fn a_310p_with_dynamic_vnpus() {
    let mut node = Node::new("atlas-300v");
    let volcano = Volcano::serve(&node).await;
    start(&mut node, &["--volcano", "--node-name=node", "--dynamic-vnpu"]);
    let cores = "huawei.com/npu-core";
    node.offers(cores, 16).await;
    for (pod, count, chosen) in [("small", 2, "0-vir02"), ("whole", 8, "1")] {
        let annotations = json!({cores: chosen, "predicate-time": "1"});
        volcano.admit(&node, pod, (cores, count), annotations).await.unwrap();
    }
    check_outputs("dynamic-vnpu", &node).await;
}

#[tokio::test]
async fn a_chip_that_volcano_chose() {
    let mut node = Node::new("atlas-300t-a2");
    let volcano = Volcano::serve(&node).await;
    start(&mut node, &VOLCANO);
    node.unhealthy(&NONE).await;
    let annotations = json!({ASCEND910: "Ascend910-1", "predicate-time": "1"});
    volcano.admit(&node, "job", (ASCEND910, 1), annotations).await.unwrap();
    check_outputs("volcano", &node).await;
}

#[tokio::test]
async fn a_soft_share() {
    let mut node = Node::new("atlas-300t-a2");
    let volcano = Volcano::serve(&node).await;
    let folder = format!("--soft-share-dir={}", node.path("soft").display());
    start(&mut node, &["--volcano", "--node-name=node", "--share-count=100", &folder]);
    node.offers(ASCEND910, 200).await;
    let annotations = json!({
        ASCEND910: "Ascend910-1",
        "huawei.com/scheduler.softShareDev.aicoreQuota": "30",
        "huawei.com/scheduler.softShareDev.hbmQuota": "2048",
        "huawei.com/scheduler.softShareDev.policy": "elastic",
    });
    volcano.admit(&node, "job", (ASCEND910, 30), annotations).await.unwrap();
    check_outputs("soft-share", &node).await;
}

#[tokio::test]
async fn a_dra_claim() {
    let mut cluster = Cluster::new("atlas-300t-a2").await;
    cluster.start(&COMMON_FLAGS).await;
    let devices = cluster.listed("0 1").await;
    cluster.allocate("job", &[devices[0]["name"].as_str().unwrap()], json!([]));
    cluster.prepare(claim("job")).await.unwrap();
    check_outputs("dra", &cluster.node).await;
}

#[tokio::test]
async fn a_pci_device() {
    let mut node = Node::new(SERVER);
    let resource = "example.com/fpga";
    let rule = json!({
        "resource": resource, "vendor": "10ee", "device": "6a90", "driver": "xocl",
        "labels": {"example.com/board": "f3"}, "nodes": ["drm/renderD*"],
    });
    fs::write(node.path("rules.yaml"), json!({"pci": [rule]}).to_string()).unwrap();
    let bus = PciBus::new(node.machine.host_root()).unwrap();
    let card = bus.plug("0000:3b:00.0", [0x10ee, 0x6a90, 0x10ee, 0x4351]).unwrap();
    card.bind("xocl", 128).unwrap();
    card.set_errors(PcieError::Correctable, 7).unwrap();
    start(&mut node, &["--config=rules.yaml", "--backend=pci"]);
    node.offers(resource, 1).await;
    node.kubelet.admit("job", resource, 1).await.unwrap();
    check_outputs("pci", &node).await;
}
