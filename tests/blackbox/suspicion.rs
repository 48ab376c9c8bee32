//! What the agent infers, and withholds a chip for only by policy.

use std::fs;

use crate::node::*;

async fn watchful(policy: &str) -> Node {
    let mut node = Node::new(SERVER);
    set_policy(&node, policy);
    node.start(&["--config=settings.yaml", "--process-grace=1s", "--poll-interval=20ms"]);
    node.unhealthy(&[]).await;
    node
}

fn set_policy(node: &Node, policy: &str) {
    fs::write(node.path("settings.yaml"), format!("policy: {{{policy}}}")).unwrap();
}

#[tokio::test]
async fn h8_a_process_that_outlives_its_pod_is_flagged_avoided_and_never_killed() {
    let node = watchful("").await;
    node.admit("job", 1).await;
    node.mock("add-process 0 4242").await;
    let both = |status: &serde_json::Value| {
        status["chips"][0]["readings"]["pids"][0] == 4242
            && status["chips"][0]["pods"][0].is_object()
    };
    node.status_when("the pod and its process", both).await;
    node.kubelet.remove("job");

    let status = node.reasons(0, &["leftover-process"]).await;
    assert_eq!(status["chips"][0]["reasons"][0]["meaning"], "PIDs [4242] outlived pod default/job");
    assert_eq!(node.admit("next", 2).await, [1, 2]);
    assert_eq!(node.history(), [NONE]);
    set_policy(&node, "withhold: [leftover-process]");
    node.unhealthy(&[0]).await;
    assert_eq!(node.machine.state().unwrap().chips[&0].processes.len(), 1);
    node.mock("end-process 0").await;
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn i5_use_without_allocation_is_reported_and_the_chip_is_chosen_last() {
    let node = watchful("").await;
    node.mock("add-process 1 777").await;
    node.reasons(1, &["stray-process"]).await;
    assert_eq!(node.admit("a", 3).await, [0, 2, 3]);
    assert_eq!(node.admit("b", 5).await, [1, 4, 5, 6, 7]);
}

#[tokio::test]
async fn h9_a_broken_network_is_a_verdict_of_its_own() {
    let node = watchful("levels: {81078603: SubHealthFault}").await;
    let file = node.host_path("/etc/hccn.conf");
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("192.0.2.11", "192.0.2.99"))
        .unwrap();
    node.mock("link 0 down").await;
    node.reasons(0, &["network"]).await;
    let status = node.reasons(1, &["address"]).await;
    assert_eq!(
        status["chips"][1]["reasons"][0]["meaning"],
        "the port has 192.0.2.11, and /etc/hccn.conf says 192.0.2.99"
    );
    assert_eq!(node.metrics().await.chip("npu_agent_chip_network_healthy", 0), Some(0.0));
    assert_eq!(node.admit("job", 1).await, [2]);
    assert_eq!(node.history(), [NONE]);

    set_policy(&node, "levels: {81078603: SubHealthFault}, withhold: [network, address]");
    node.unhealthy(&[0, 1]).await;
    node.install_script("/usr/local/Ascend/driver/tools/hccn_tool", "exit 1");
    node.unhealthy(&[1]).await;
}

#[tokio::test]
async fn a_job_that_makes_no_progress_is_reported_once_detection_is_on() {
    let node = watchful("").await;
    node.admit("job", 2).await;
    node.mock("add-process 0 10 --idle").await;
    node.mock("add-process 1 11").await;
    let config = r#"{"HangDetection": {"Enabled": true, "Threshold": {"DetectDuration": 1}}}"#;
    fs::write(node.path("hangDetectionConfig.json"), config).unwrap();
    let status = node.reasons(0, &["hang"]).await;
    assert_eq!(status["chips"][0]["reasons"][0]["code"], "200001002");
    assert!(status["chips"][1]["reasons"][0].is_null());
    assert_eq!(node.history(), [NONE]);
}
