//! Pausing a node for maintenance, by command. `tests/cluster` has the label.

use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::api_server::ApiServer;
use crate::node::*;

const ALL: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

#[tokio::test]
async fn a_pause_closes_the_driver_across_a_restart_and_a_resume_keeps_all_records() {
    let mut node = Node::new(SERVER);
    let api = ApiServer::serve(&node).await;
    let flags = ["--node-name=node", "--answer-timeout=2s"];
    node.start(&flags);
    node.unhealthy(&[]).await;
    node.blip(3, "80E01801").await;
    node.blip(3, "80E01801").await;
    node.succeed("cordon 5").await;
    let reasons = || {
        let written = &api.objects().written;
        written
            .iter()
            .filter_map(|event| Some(event["reason"].as_str()?.to_owned()))
            .collect::<Vec<_>>()
    };
    eventually("the cordon's Event", async || reasons().pop().filter(|last| last == "NPUWithheld"))
        .await;
    api.objects().written.clear();

    assert_eq!(node.succeed("pause").await, "The node is paused, and the driver is closed.\n");
    assert_eq!(node.probes(), [0; 0]);
    node.unhealthy(&ALL).await;
    eventually("one Event", async || (reasons() == ["NPUPaused"]).then_some(())).await;
    let calls = node.calls().len();

    node.stop(Signal::SIGKILL).await;
    let library = node.host_path("/usr/local/Ascend/driver/lib64/driver/libdcmi.so");
    fs::rename(&library, node.path("old-library")).unwrap();
    node.mock("raise 1 80E01801 --once").await;
    node.start(&flags);
    node.unhealthy(&ALL).await;
    let status =
        node.status_when("a closed driver", |status| status["driver_closed"] == true).await;
    assert_eq!((&status["ready"], &status["problems"]), (&json!(true), &json!([])));
    node.reasons(0, &["paused"]).await;
    let page = node.metrics().await;
    assert_eq!(page.node("npu_agent_paused"), Some(1.0));
    assert_eq!(page.chip("npu_chip_info_health_status", 0), None);
    assert!(node.fail("reset 0").await.contains("the node is paused"));
    assert_eq!(node.calls().len(), calls);

    fs::rename(node.path("old-library"), &library).unwrap();
    assert!(node.succeed("resume").await.starts_with("The node has resumed"));
    node.unhealthy(&[3, 5]).await;
    node.reasons(3, &["separation"]).await;
    assert_eq!(node.succeed("resume").await, "The node was not paused.\n");
}

#[tokio::test]
async fn a_pause_ends_the_probe_of_the_switches_and_keeps_their_faults() {
    let node = Node::running("atlas-9000-a3", &["--poll-interval=20ms"]).await;
    node.mock("raise-switch [0x00f103b0,155907,na,na]").await;
    node.reasons(0, &["switch"]).await;
    assert_eq!(node.probes().len(), 2);
    node.succeed("pause").await;
    assert_eq!(node.probes(), [0; 0]);

    // The faults of switches that cannot be read expire after 120 polls.
    let paused = Instant::now();
    node.status_when("that time to pass", |_| paused.elapsed() > Duration::from_secs(3)).await;
    node.reasons(0, &["switch", "paused"]).await;
    node.succeed("resume").await;
    node.mock("mend").await;
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn a_node_whose_driver_is_not_installed_yet_can_be_paused() {
    let mut node = Node::new(SERVER);
    let library = node.host_path("/usr/local/Ascend/driver/lib64/driver/libdcmi.so");
    fs::rename(&library, node.path("library")).unwrap();
    node.start(&[]);
    node.not_ready("libdcmi.so").await;
    node.succeed("pause").await;
    node.ready().await;
    fs::rename(node.path("library"), &library).unwrap();
    node.succeed("resume").await;
    node.unhealthy(&[]).await;
}
