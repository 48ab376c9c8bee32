//! The JSON of the commands that need no running agent.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;

use super::{facts, fixed_api, golden};
use crate::node::*;

/// The exit code is ignored, because `doctor` also judges the real disk.
async fn check_json(file: &str, node: &Node, line: &str, fixed: &[&str]) {
    golden::check(file, async || {
        let output = node.output(line).await;
        let document: Value = serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|_| panic!("{line}: {}", text(&output.stderr)));
        facts::of_json(&document, fixed)
    })
    .await;
}

#[tokio::test]
async fn doctor_keeps_its_keys_and_the_names_of_its_checks() {
    let node = Node::new(SERVER);
    // With no kubeconfig one check fails, so the report has a cure.
    check_json("doctor.txt", &node, "doctor --json --node-name=node", &["name"]).await;
}

#[tokio::test]
async fn a_cdi_spec_keeps_its_keys_and_device_names() {
    let node = Node::new("atlas-300t-a2");
    check_json("cdi.txt", &node, "cdi --print", &["cdiVersion", "kind", "name"]).await;
}

#[tokio::test]
async fn fleet_keeps_its_keys() {
    let node = Node::new(SERVER);
    let node_object = json!({
        "metadata": {"name": "node", "labels": {"accelerator": "huawei-Ascend910"}},
        "status": {
            "capacity": {ASCEND910: "8"},
            "allocatable": {ASCEND910: "5"},
            "conditions": [{"type": "NPUHealthy", "status": "False", "message": "3 are unfit"}],
        },
    });
    let fault =
        json!({"npu_name": "Ascend910-0", "fault_code": "80E18402", "fault_level": "SeparateNPU"});
    let lists = json!({
        "huawei.com/Ascend910-Unhealthy": "Ascend910-0",
        "huawei.com/Ascend910-Recovering": "Ascend910-1",
        "huawei.com/Ascend910-NetworkUnhealthy": "Ascend910-3",
        "huawei.com/Ascend910-Fault": json!([fault]).to_string(),
    });
    let report = json!({
        "DeviceInfoCfg": json!({"DeviceInfo": {"DeviceList": lists, "UpdateTime": 1}}).to_string(),
        "ManuallySeparateNPU": "Ascend910-2",
    });
    fixed_api::serve(&node, node_object, report).await;
    check_json("fleet.txt", &node, "fleet --json", &[]).await;
}

#[tokio::test]
async fn a_watched_status_keeps_the_key_of_its_error() {
    let node = Node::new(SERVER);
    golden::check("status-error.txt", async || {
        let mut command = node.command(&["status", "--json", "--watch"]);
        let mut watch = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
        let line = timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap().unwrap();
        facts::of_json(&serde_json::from_str(&line).unwrap(), &[])
    })
    .await;
}
