//! Chips that are slow or worn, and links that work badly, made so with the mock's commands.

mod month;
mod scenes;

use std::fs;

use npu_agent_model::{Degradation, MetricGroup};
use serde_json::Value;

use crate::node::*;

/// A minute is long for a test, and one reading over the limit saves feeding a counter.
const QUICK: &str = "degradation: {throttled: {after: 300ms}, link-degraded: {readings: 1}}";

async fn watchful(machine: &str, policy: &str, flags: &[&str]) -> Node {
    let mut node = Node::new(machine);
    set_policy(&node, policy);
    node.start(&[&["--config=settings.yaml", "--poll-interval=20ms"], flags].concat());
    node.unhealthy(&[]).await;
    node
}

fn set_policy(node: &Node, policy: &str) {
    fs::write(node.path("settings.yaml"), format!("policy: {{{policy}}}")).unwrap();
}

fn reason<'a>(status: &'a Value, chip: usize, kind: &str) -> Option<&'a Value> {
    status["chips"][chip]["reasons"].as_array()?.iter().find(|reason| reason["kind"] == kind)
}

/// Waits until the chip has this reason, with these words in its evidence.
async fn shows(node: &Node, chip: usize, kind: &str, words: &str) {
    let has_words = |reason: &Value| reason["meaning"].as_str().unwrap().contains(words);
    let found = |status: &Value| reason(status, chip, kind).is_some_and(has_words);
    node.status_when(&format!("{kind} with {words:?}"), found).await;
}

/// Repeats a command that adds to a counter until the chip has the reason. The agent counts only
/// what is added between two of its readings.
async fn feed(node: &Node, command: &str, chip: usize, kind: &str) -> String {
    eventually(kind, async || {
        node.mock(command).await;
        Some(reason(&node.status().await, chip, kind)?["meaning"].as_str()?.to_owned())
    })
    .await
}

#[tokio::test]
async fn a_throttled_chip_is_placed_last_and_its_changing_evidence_is_logged_once() {
    let node = watchful(SERVER, QUICK, &[]).await;
    for command in ["add-process 0 10", "add-process 1 11", "throttle 0 800", "throttle 2 800"] {
        node.mock(command).await;
    }
    shows(&node, 0, "throttled", "at 104 °C: too hot; its neighbours run at 1800").await;
    node.mock("throttle 0 900 --cause power-cap").await;
    shows(&node, 0, "throttled", "900 of 1800 MHz").await;
    assert_eq!(node.log().matches("of 1800 MHz").count(), 1, "{}", node.log());
    let metrics = node.get("/metrics").await.1;
    assert!(metrics.contains("because it is too hot") && !metrics.contains("of 1800 MHz"));
    assert!(reason(&node.status().await, 2, "throttled").is_none(), "chip 2 is idle");

    assert!(!node.admit("job", 7).await.contains(&0));
    assert_eq!(node.history(), [NONE]);
    node.mock("mend 0").await;
    node.reasons(0, &[]).await;
}

#[tokio::test]
async fn worn_memory_is_withheld_by_policy_over_a_restart_and_owes_no_test() {
    let flags = ["--acceptance-test=/bin/false", "--hot-reset"];
    let mut node = watchful(SERVER, "", &flags).await;
    node.mock("retire-pages 3 60").await;
    shows(&node, 3, "memory-wear", "60 retired pages; the memory is worn out at 64").await;
    assert_eq!(node.history(), [NONE]);
    set_policy(&node, "withhold: memory-wear");
    node.unhealthy(&[3]).await;

    node.stop(nix::sys::signal::Signal::SIGTERM).await;
    node.start(&[&["--config=settings.yaml", "--poll-interval=20ms"], &flags[..]].concat());
    node.unhealthy(&[3]).await;
    assert_eq!(node.history(), [[3]]);
    set_policy(&node, "withhold: memory-wear, degradation: {memory-wear: {retired-pages: 61}}");
    node.reasons(3, &[]).await;
    assert!(node.machine.state().unwrap().resets.is_empty());
}

#[tokio::test]
async fn a_link_that_loses_lanes_or_has_errors_is_degraded() {
    let node = watchful(SERVER, QUICK, &[]).await;
    node.mock("hccs 1 2 --lanes 2").await;
    let evidence = feed(&node, "fec 2 --uncorrected 50", 2, "link-degraded").await;
    assert!(evidence.contains("uncorrectable codewords"), "{evidence}");
    shows(&node, 1, "link-degraded", "HCCS link 2 has 2 of 4 lanes").await;
}

#[tokio::test]
async fn a_link_that_drops_eight_times_is_flapping_until_it_is_released() {
    let node = watchful(SERVER, "withhold: link-flapping", &[]).await;
    for _ in 0..8 {
        node.mock("raise 1 81078603").await;
        node.mock("clear 1").await;
    }
    shows(&node, 1, "link-flapping", "the network link dropped 8 times within 15m").await;
    feed(&node, "flap 2 8", 2, "link-flapping").await;
    node.unhealthy(&[1, 2]).await;
    assert!(node.succeed("release 1").await.contains("is released"));
    node.unhealthy(&[2]).await;
}

#[tokio::test]
async fn a_narrow_pcie_link_is_degraded_and_a_slow_idle_one_is_not() {
    let node = watchful(SERVER, "", &[]).await;
    node.mock("pcie 2 --speed 2.5").await;
    node.mock("pcie 1 --lanes 8").await;
    shows(&node, 1, "pcie-degraded", "the PCIe link has 8 of 16 lanes").await;
    assert!(reason(&node.status().await, 2, "pcie-degraded").is_none());
    node.mock("add-process 2 10").await;
    shows(&node, 2, "pcie-degraded", "2.5 of 16 GT/s under load").await;
}

#[tokio::test]
async fn weak_light_is_judged_by_the_modules_own_limit() {
    let node = watchful(SERVER, "", &[]).await;
    node.mock("optics 2 --absent").await;
    node.mock("optics 1 --rx 0.1 --lane 2").await;
    let words = "receives -10.0 dBm on its weakest lane, and the lower limit is -8.4";
    shows(&node, 1, "optics", words).await;
    assert!(reason(&node.status().await, 2, "optics").is_none());
}

#[tokio::test]
async fn hiding_every_metric_group_blinds_no_detector_and_the_policy_can_withhold_for_each() {
    let all_off = MetricGroup::named().map(|(name, _)| format!("{name}=off")).join(",");
    let policy = format!("{QUICK}, withhold: [{}]", Degradation::KINDS.join(", "));
    let node = watchful(SERVER, &policy, &[&format!("--metric-groups={all_off}")]).await;
    for command in [
        "add-process 0 10",
        "throttle 0 800",
        "retire-pages 1 17 --bank 1",
        "hccs 2 1 --lanes 1",
        "pcie 4 --lanes 4",
        "optics 5 --snr 12",
    ] {
        node.mock(command).await;
    }
    feed(&node, "flap 3 8", 3, "link-flapping").await;
    node.unhealthy(&[0, 1, 2, 3, 4, 5]).await;
    shows(&node, 1, "memory-wear", "one bank has multi-bit errors at 17 addresses").await;
    let status = node.status().await;
    for (chip, kind) in Degradation::KINDS.into_iter().enumerate() {
        assert_eq!(reason(&status, chip, kind).unwrap()["impact"], "withhold", "{kind}");
    }
}

#[tokio::test]
async fn check_config_names_a_wrong_limit() {
    let node = Node::new(SERVER);
    for (limits, words) in [
        ("throtled: {after: 1m}", "did you mean"),
        ("throttled: {after: 60}", "degradation.throttled.after: \"60\" is not a time"),
        ("link-flapping: {drops: 1}", "a whole number from 2 to 100"),
        ("optics: {min-dbm: '-7,5'}", "\"-7,5\" is not a number from -40 to 40"),
        ("optics: {min-dbm: 3, max-dbm: -3.5}", "-3.5 is not above min-dbm"),
    ] {
        set_policy(&node, &format!("degradation: {{{limits}}}"));
        let output = node.output("check-config settings.yaml").await;
        let printed = text(&output.stdout) + &text(&output.stderr);
        assert!(!output.status.success() && printed.contains(words), "{printed}");
    }
}
