//! A driver that answers slowly is not a sick chip.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::node::*;

#[tokio::test]
async fn a_restart_says_nothing_until_the_chips_have_answered() {
    let mut node = Node::running(SERVER, &[]).await;
    node.succeed("cordon 1").await;
    node.stop(Signal::SIGTERM).await;
    node.mock("slow 250ms").await;
    node.start(&[]);
    node.unhealthy(&[1]).await;
    assert_eq!(node.history(), [[1]]);
    assert_eq!(node.admit("job", 7).await, [0, 2, 3, 4, 5, 6, 7]);
}

#[tokio::test]
async fn a_restart_waits_no_longer_than_the_answer_timeout() {
    let mut node = Node::running(SERVER, &[]).await;
    node.stop(Signal::SIGTERM).await;
    node.mock("hang 3").await;
    node.start(&["--answer-timeout=3s"]);
    node.unhealthy(&[3]).await;
    node.reasons(3, &["no-answer"]).await;
    assert_eq!(node.history(), [[3]]);
}

#[tokio::test]
async fn behind_one_slow_lock_health_goes_first_and_no_healthy_chip_is_withheld() {
    // A quarter of the default times, and of calls that take 5 to 200 ms.
    let flags = ["--answer-timeout=2500ms", "--poll-interval=250ms"];
    let node = Node::running("atlas-200t-a2-box16", &flags).await;
    node.mock("slow 1ms --up-to 50ms --one-lock").await;
    node.problem("the driver is slow").await;
    node.polls(2).await;

    let before = node.calls().len();
    node.polls(4).await;
    let calls = node.calls().split_off(before);
    let is_health = |call: &&String| call.ends_with("_health") || call.ends_with("_errorcode_v2");
    let for_health = calls.iter().filter(is_health).count();
    assert!(for_health * 3 > calls.len() * 2, "{for_health} of {} calls", calls.len());
    node.mock("raise 9 80E18402 --no-event").await;
    node.unhealthy(&[9]).await;
    assert_eq!((node.history(), node.count_calls("dcmi_init")), (vec![vec![], vec![9]], 1));

    node.mock("mend").await;
    node.status_when("the usual pace", |status| status["problems"][0] == Value::Null).await;
}

#[tokio::test]
async fn a_restart_waits_past_the_answer_timeout_for_a_driver_that_is_only_slow() {
    let mut node = Node::running("atlas-300t-a2", &[]).await;
    node.stop(Signal::SIGTERM).await;
    // A chip's first description and health take 16 calls. The two calls of a health check must
    // take over a tenth of the time-out even if they do not wait for the lock.
    node.mock("slow 260ms --one-lock").await;
    node.start(&["--answer-timeout=5s"]);
    node.unhealthy(&[]).await;
    assert_eq!(node.history(), [NONE]);
}
