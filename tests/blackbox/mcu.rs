//! The card's controller, which can be silent while its chips work.

use nix::sys::signal::Signal;
use npu_hal_mock::Presence;
use serde_json::{Value, json};

use crate::node::*;
use crate::repair::{QUICK, repairing, resets};

const A950: &str = "atlas-350";

#[tokio::test]
async fn a_950s_mcu_gets_two_requests_in_five_polls() {
    let node = Node::running(A950, &[]).await;
    node.polls(10).await;
    node.mock("raise 3 80E18402 --no-event").await;
    node.unhealthy(&[3]).await;
    let requests = node.count_calls("mcu_request");
    let polls = node.count_calls("dcmiv2_get_device_current_fault_event");
    // The vendor's exporter makes three in five seconds.
    assert!(requests * 5 <= polls * 3, "{requests} requests in {polls} polls");
}

#[tokio::test]
async fn a_silent_mcu_withholds_no_950_and_hides_no_fault_of_the_chip() {
    let silence = async |how| {
        let node = Node::running(A950, &[QUICK_TIMEOUT]).await;
        node.mock(&format!("{how} --call mcu")).await;
        node.problem("the MCU does not answer").await;
        node.mock("raise 3 80E18000").await;
        node.unhealthy(&[3]).await;
        node.mock("clear 3").await;
        node.mock("raise 4 80E18402 --no-event").await;
        node.mock("drop 5").await;
        node.mock("fail 6 --call die_id").await;
        node.unhealthy(&[4, 5, 6]).await;
        assert!(node.history().concat().iter().all(|chip| [3, 4, 5, 6].contains(chip)), "{how}");

        node.mock("mend").await;
        node.unhealthy(&[]).await;
        node.status_when("its answer", |status| status["problems"][0] == Value::Null).await;
    };
    tokio::join!(silence("hang"), silence("fail"));
}

#[tokio::test]
async fn a_950_that_is_gone_for_one_poll_is_only_withheld() {
    let node = Node::running(A950, &["--poll-interval=2s", "--recovery-delay=1h"]).await;
    let set_all = |presence| {
        node.machine
            .update(|state| state.chips.values_mut().for_each(|chip| chip.presence = presence))
            .unwrap();
    };
    // The fifth poll is the one in which the full health call is made too.
    let polls = || node.count_calls("dcmiv2_get_device_boot_status");
    eventually("the fourth poll", async || (polls() >= 5 * 8).then_some(())).await;
    set_all(Presence::NotReady);
    node.unhealthy(&[0, 1, 2, 3, 4, 5, 6, 7]).await;
    set_all(Presence::Up);
    let back = |chip: &Value| chip["reasons"][0]["ends_in_seconds"].is_number();
    let status = node
        .status_when("their return", |status| status["chips"].as_array().unwrap().iter().all(back))
        .await;
    assert!(status["chips"].as_array().unwrap().iter().all(|chip| chip["must_leave"] == false));
}

#[tokio::test]
async fn a_950_that_has_lost_its_heartbeat_is_reset_though_no_message_reaches_it() {
    let node = repairing(A950, &QUICK).await;
    node.mock("fail 2 --call mcu --status -8006").await;
    node.mock("fail 2 --call die_id --status -8006").await;
    node.mock("raise 2 40F84E00 --severity critical").await;
    assert_eq!(eventually("a reset", async || resets(&node).pop()).await.chips, [2]);
}

#[tokio::test]
async fn a_950s_library_without_the_list_of_events_is_polled_through_the_mcu() {
    let node = Node::running(A950, &[QUICK_TIMEOUT]).await;
    node.mock("fail --call current_fault_event --status -8255").await;
    node.mock("raise 2 80E18402 --no-event").await;
    node.unhealthy(&[2]).await;
    node.mock("fail --call mcu").await;
    node.problem("the MCU does not answer").await;
    node.mock("fail 6 --call die_id").await;
    node.unhealthy(&[2, 6]).await;
    assert_eq!(node.history(), [vec![], vec![2], vec![2, 6]]);
}

#[tokio::test]
async fn a_fault_of_the_mcu_counts_and_outlasts_its_silence() {
    let mut node = Node::new(A950);
    node.mock("raise 2 80E18402 --mcu").await;
    node.start(&[]);
    node.unhealthy(&[2]).await;
    node.stop(Signal::SIGTERM).await;

    node.mock("hang --call mcu").await;
    node.start(&[QUICK_TIMEOUT]);
    node.problem("the MCU does not answer").await;
    node.unhealthy(&[2]).await;
    node.mock("raise 3 80E18000 --once").await;
    node.unhealthy(&[2, 3]).await;
    node.unhealthy(&[2]).await;
    assert_eq!(node.history(), [vec![2], vec![2, 3], vec![2]]);
    node.mock("mend").await;
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn a_subscription_that_failed_early_is_shown_and_tried_again() {
    let mut node = Node::new(A950);
    node.mock("fail --call die_id --status -8006").await;
    node.start(&[]);
    node.problem("fault events are off").await;
    node.mock("mend").await;
    node.status_when("events", |status| status["problems"][0] == Value::Null).await;
    node.mock("raise 3 80E18000 --once").await;
    node.kubelet_sees("the event", |view| view.allocatable("huawei.com/npu").len() == 7).await;
    assert_eq!(node.count_calls("dcmiv2_init"), 1);
}

#[tokio::test]
async fn a_driver_without_events_is_noted_and_is_no_problem() {
    let node = Node::running("atlas-300i", &[]).await;
    let status = node.status_when("no problem", |status| status["problems"] == json!([])).await;
    assert!(status["notes"][0].as_str().unwrap().contains("fault events are off"));
    assert!(node.succeed("status").await.contains("Note: fault events are off"));
}

#[tokio::test]
async fn a_950s_unknown_code_has_the_drivers_words() {
    let node = Node::running(A950, &[]).await;
    node.mock("raise 2 12345678 --no-event").await;
    let described =
        |status: &Value| status["chips"][2]["reasons"].to_string().contains("simulated fault");
    node.status_when("its meaning", described).await;
}

#[tokio::test]
async fn the_serial_number_of_a_silent_mcu_is_asked_for_again() {
    let mut node = Node::new("atlas-300t-a2");
    node.mock("fail 1 --call mcu").await;
    node.start(&["--poll-interval=20ms"]);
    let serial_numbers =
        async |words: &str| node.get("/metrics").await.1.contains(words).then_some(());
    eventually("the other card's", async || serial_numbers("MOCK000002").await).await;
    node.polls(10).await;
    assert_eq!(serial_numbers("MOCK000005").await, None);
    node.mock("mend").await;
    eventually("its own", async || serial_numbers("MOCK000005").await).await;
}
