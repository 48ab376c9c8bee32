//! Chips that are swapped, replaced and put back, and separations that outlast the policy.

use std::fs;

use nix::sys::signal::Signal;

use crate::api_server::ApiServer;
use crate::node::*;

async fn separate(node: &Node, chip: usize) {
    node.blip(chip, "80E01801").await;
    node.blip(chip, "80E01801").await;
    node.reasons(chip, &["separation"]).await;
}

/// Changes the machine while the agent is stopped.
async fn service(node: &mut Node, change: &str) {
    node.stop(Signal::SIGTERM).await;
    node.mock(change).await;
    node.start(&["--node-name=node"]);
}

async fn event_says(api: &ApiServer, reason: &str, words: &str) {
    eventually(words, async || {
        let written = &api.objects().written;
        let mut events = written.iter().filter(|event| event["reason"] == reason);
        events.any(|event| event["message"].as_str().unwrap().contains(words)).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_separation_follows_its_chip_and_a_cordon_stays_with_the_slot() {
    let mut node = Node::running(SERVER, &[]).await;
    let api = ApiServer::serve(&node).await;
    separate(&node, 2).await;
    node.succeed("cordon 5").await;
    assert!(!node.log().contains("new chip"));

    service(&mut node, "swap 2 3").await;
    node.unhealthy(&[3, 5]).await;
    assert_eq!(node.history(), [[3, 5]], "the separated chip is never offered");
    assert_eq!(node.log().matches("chip moved").count(), 2);
    event_says(&api, "NPUMoved", "Ascend910-3 is the chip that was Ascend910-2").await;

    service(&mut node, "replace 3").await;
    node.unhealthy(&[5]).await;
    assert!(node.log().contains("new chip"));
    event_says(&api, "NPUNew", "Ascend910-3 is a new chip").await;

    service(&mut node, "replace 5").await;
    node.unhealthy(&[5]).await;

    service(&mut node, "replace 2 --original").await;
    node.unhealthy(&[2, 5]).await;
    event_says(&api, "NPUMoved", "Ascend910-2 is the chip that was Ascend910-3").await;
}

#[tokio::test]
async fn an_empty_policy_lifts_no_separation_and_a_release_is_logged() {
    let mut node = Node::running(SERVER, &[]).await;
    separate(&node, 2).await;
    fs::write(node.path("faultCustomization.json"), "{}").unwrap();
    eventually("the new policy", async || node.log().contains("policy changed").then_some(()))
        .await;
    node.stop(Signal::SIGTERM).await;
    node.start(&[]);
    let status = node.reasons(2, &["separation"]).await;
    assert!(status["chips"][2]["reasons"].to_string().contains("2 times within 24h"));

    node.succeed("release 2").await;
    node.unhealthy(&[]).await;
    let log = node.log();
    let line = log.lines().find(|line| line.contains("separation lifted")).unwrap();
    assert!(line.contains("80E01801") && line.contains("operator"), "{line}");
}
