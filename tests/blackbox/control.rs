use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;

use crate::node::*;

#[tokio::test]
async fn n4_a_cordon_has_a_note_spares_the_pod_and_survives_a_restart() {
    let mut node = Node::running(SERVER, &[]).await;
    node.admit("job", 1).await;
    node.status_when("the pod", |status| status["chips"][0]["pods"][0].is_object()).await;
    let done = node.succeed("cordon ascend910-0 --note fan").await;
    assert_eq!(done, "Ascend910-0 is cordoned, and takes no new work. Pod default/job runs on.\n");
    node.stop(Signal::SIGKILL).await;
    node.start(&[]);
    node.reasons(0, &["cordon"]).await;

    assert_eq!(node.status().await["chips"][0]["must_leave"], false);
    assert!(node.succeed("status").await.contains("Ascend910-0 is CORDONED:\n  cordon: fan"));
    assert_eq!(node.metrics().await.chip("npu_chip_info_health_status", 0), Some(1.0));
    assert!(node.succeed("release 0").await.ends_with("It is still withheld (cordon: fan).\n"));
    // Kubelet is told once the pod has gone.
    node.kubelet.remove("job");
    node.unhealthy(&[0]).await;
    assert_eq!(node.succeed("uncordon 0").await, "Ascend910-0 is uncordoned.\n");
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn h7_metrics_status_and_one_log_entry_say_why_capacity_fell() {
    let node = Node::running(SERVER, &[]).await;
    node.admit("train", 2).await;
    node.status_when("the pod", |status| status["chips"][1]["pods"][0].is_object()).await;
    node.mock("raise 1 80E0020B").await;
    let reason = node.reasons(1, &["fault"]).await["chips"][1]["reasons"][0].clone();
    node.polls(5).await;

    let labels = [
        ("chip", "Ascend910-1"),
        ("code", "80E0020B"),
        ("meaning", "HBM critically hot"),
        ("pod_name", "train"),
    ];
    let began = node
        .metrics()
        .await
        .find("npu_agent_chip_reason_start_time_seconds", &labels)
        .unwrap()
        .value;
    let shown = humantime::parse_rfc3339(reason["since"].as_str().unwrap()).unwrap();
    assert_eq!(shown.duration_since(std::time::UNIX_EPOCH).unwrap().as_secs(), began as u64);
    let entry = r#"code="80E0020B" fault_level="SeparateNPU" meaning="HBM critically hot" pod="default/train""#;
    assert_eq!(node.log().matches(entry).count(), 1);
}

#[tokio::test]
async fn errors_name_the_valid_chips() {
    let node = Node::running("atlas-300i-pro", &[]).await;
    for command in ["cordon 1", "uncordon Ascend910-0", "release x", "reset 9"] {
        let error = node.fail(command).await;
        assert!(
            error.ends_with(
                "this node has Ascend310P-0, Ascend310P-2, Ascend310P-3, Ascend310P-5\n"
            ),
            "{error}"
        );
    }
    assert!(
        node.fail(&format!("cordon 0 --note {}", "x".repeat(257))).await.contains("at most 256")
    );
}

#[tokio::test]
async fn explain_works_without_an_agent() {
    let expected = "80E01801: HBM: uncorrectable ECC, page still in use\n\
        Level RestartBusiness: the chip takes no new work, and running work must leave; a reset is the cure";
    let said = Node::new(SERVER).succeed("explain 0x80e01801").await;
    assert!(said.starts_with(expected) && said.contains("2 times within 24h"), "{said}");
    assert!(said.ends_with("this is the default policy.\n"));
    let port_down = Node::new(SERVER).succeed("explain 020001002").await;
    assert!(port_down.contains("SeparateNPU") && !port_down.contains("offender"), "{port_down}");
}

#[tokio::test]
async fn watch_follows_changes() {
    let node = Node::running(SERVER, &[]).await;
    let mut watch =
        node.command(&["status", "--watch", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut offered = async || {
        serde_json::from_str::<Value>(&lines.next_line().await.unwrap().unwrap()).unwrap()["chips"]
            [2]["offered"]
            .clone()
    };
    assert_eq!(offered().await, json!(true));
    node.succeed("cordon 2").await;
    timeout(PATIENCE, async { while offered().await != json!(false) {} }).await.unwrap();
    drop(lines);
    assert!(timeout(PATIENCE, watch.wait()).await.unwrap().unwrap().success());
}
