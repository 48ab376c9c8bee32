use std::fs;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::node::*;

fn verdict(status: &Value, chip: usize) -> Value {
    let chip = &status["chips"][chip];
    json!([chip["reasons"][0]["kind"], chip["offered"], chip["must_leave"]])
}

#[tokio::test]
async fn an_event_alone_takes_the_right_chip_out() {
    // On both, the event's logical id is another chip's physical id, or nobody's.
    for (machine, chip) in [("atlas-300i-pro", 5), ("atlas-850", 0)] {
        let node = Node::running(machine, &["--poll-interval=30m", "--answer-timeout=1h"]).await;
        node.mock(&format!("raise {chip} 80E01801")).await;
        node.unhealthy(&[chip]).await;
    }
}

#[tokio::test]
async fn polling_alone_finds_a_fault_on_a_310_which_has_no_events() {
    let node = Node::running("atlas-300i", &[]).await;
    node.mock("raise 6 A8028801").await;
    node.unhealthy(&[6]).await;
    node.mock("clear 6").await;
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn h1_with_every_event_lost_kubelet_metrics_and_status_still_agree() {
    let node = Node::running(SERVER, &[]).await;
    node.mock("raise 3 80E01801 --no-event").await;
    node.unhealthy(&[3]).await;
    let (status, page) = (node.status().await, node.metrics().await);
    assert_eq!(verdict(&status, 3), json!(["fault", false, true]));
    let reason = &status["chips"][3]["reasons"][0];
    assert_eq!(json!([reason["code"], reason["level"]]), json!(["80E01801", "RestartBusiness"]));
    assert_eq!(page.chip("npu_chip_info_health_status", 3), Some(0.0));
    assert_eq!(page.chip("npu_chip_info_error_code", 3), Some(2_162_169_857.0));
    assert_eq!(page.chip("npu_agent_chip_offered", 3), Some(0.0));

    node.mock("clear 3 --no-event").await;
    node.unhealthy(&[]).await;
    let (status, page) = (node.status().await, node.metrics().await);
    assert_eq!(verdict(&status, 3), json!([null, true, false]));
    assert_eq!(page.chip("npu_chip_info_health_status", 3), Some(1.0));
    assert_eq!(page.chip("npu_chip_info_error_code", 3), None);
    assert_eq!(node.history(), [vec![], vec![3], vec![]], "one list for each change");
}

#[tokio::test]
async fn a_chip_stays_out_for_the_recovery_delay() {
    let node = Node::running(SERVER, &["--recovery-delay=1h"]).await;
    node.mock("raise 1 80E18000 --once").await;
    let settling = |status: &Value| {
        status["chips"][1]["reasons"][0]["way_out"]
            .as_str()
            .is_some_and(|way_out| way_out.starts_with("over"))
    };
    node.status_when("the fault to be over", settling).await;
    node.polls(5).await;
    assert_eq!(node.history(), [vec![], vec![1]]);
    assert_eq!(node.metrics().await.chip("npu_chip_info_health_status", 1), Some(0.0));
}

#[tokio::test]
async fn a_harmless_code_is_shown_and_kubelet_hears_nothing() {
    let node = Node::running(SERVER, &[]).await;
    node.mock("raise 2 80E00209").await;
    node.status_when("the fault", |status| verdict(status, 2) == json!(["fault", true, false]))
        .await;
    node.polls(3).await;
    assert_eq!(node.history(), [NONE]);
}

#[tokio::test]
async fn h4_a_lost_chip_stays_listed_and_the_others_carry_on() {
    for how in ["not-ready", "absent", "unlisted"] {
        let node = Node::running(SERVER, &[]).await;
        node.mock(&format!("drop 0 --as {how}")).await;
        node.unhealthy(&[0]).await;
        node.metrics_when("a new probe", |page| {
            page.node("npu_agent_probe_restarts_total") > Some(0.0)
        })
        .await;
        // A new probe cannot tell which chip is absent, so the old one may be the last to say so.
        let lost = |reason: &Value| {
            reason["kind"] == "lost" && (reason["impact"] == "evict" || how != "not-ready")
        };
        node.status_when(how, |status| {
            status["chips"][0]["reasons"].as_array().unwrap().iter().any(lost)
        })
        .await;
        assert_eq!(node.admit("job", 7).await, [1, 2, 3, 4, 5, 6, 7]);

        node.mock("mend").await;
        node.unhealthy(&[]).await;
        assert_eq!(node.history(), [vec![], vec![0], vec![]], "{how}");
    }
}

#[tokio::test]
async fn h4_chips_that_are_bad_at_start_are_unhealthy_from_the_first_list() {
    let mut node = Node::new(SERVER);
    for change in ["drop 0", "hang 3", "raise 5 80E18402"] {
        node.mock(change).await;
    }
    node.start(&[]);
    node.unhealthy(&[0, 3, 5]).await;
    node.ready().await;
    assert!(node.history().iter().all(|list| [0, 3, 5].iter().all(|chip| list.contains(chip))));
    node.mock("mend").await;
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn h5_a_failing_health_call_withholds_and_an_unsupported_reading_is_only_left_out() {
    let node = Node::running(SERVER, &[QUICK_TIMEOUT]).await;
    node.mock("fail 1 --call health --status -8006").await;
    node.mock("fail 2 --call voltage --status -8255").await;
    node.mock("fail 3 --call temperature").await;
    node.unhealthy(&[1]).await;

    let status = node.status().await;
    assert_eq!(verdict(&status, 1), json!(["no-answer", false, false]));
    let meaning = "health cannot be read: dcmi_get_device_health: timed out (-8006)";
    let logged = "[mock.c,lower_layer,1]:simulated failure below dcmi_get_device_health";
    assert_eq!(
        status["chips"][1]["reasons"][0]["meaning"],
        format!("{meaning}, logged as {logged}")
    );
    let page = node.metrics().await;
    assert_eq!(page.chip("npu_chip_info_health_status", 1), Some(-1.0));
    assert_eq!(page.chip("npu_chip_info_voltage", 2), None);
    assert_eq!(page.chip("npu_agent_driver_errors_total", 2), None);
    assert_eq!(page.chip("npu_chip_info_temperature", 3), None);
    assert!(page.chip("npu_agent_driver_errors_total", 3) > Some(0.0));
    assert_eq!(page.chip("npu_chip_info_voltage", 3), Some(0.85));
}

#[tokio::test]
async fn h6_a_hung_chip_costs_only_itself_and_piles_up_no_threads() {
    let node = Node::running(SERVER, &[QUICK_TIMEOUT]).await;
    let threads = |pid: &u32| fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count);
    let at_start = threads(&node.probes()[0]);
    node.mock("hang 4").await;
    node.unhealthy(&[4]).await;
    node.mock("raise 6 80E18402 --no-event").await;
    node.unhealthy(&[4, 6]).await;

    assert_eq!(verdict(&node.status().await, 4), json!(["no-answer", false, false]));
    assert!(node.metrics().await.chip("npu_chip_info_temperature", 5).is_some());
    node.ready().await;
    node.metrics_when("two new probes", |page| {
        page.node("npu_agent_probe_restarts_total") >= Some(2.0)
    })
    .await;
    let probes = node.probes();
    assert!(probes.len() <= 2 && probes.iter().all(|pid| threads(pid) <= at_start));
    node.mock("mend").await;
    node.unhealthy(&[]).await;
    assert!(node.history().concat().iter().all(|chip| [4, 6].contains(chip)));
}

#[tokio::test]
async fn h6_a_hang_of_the_whole_driver_is_reported_as_such() {
    let node = Node::running(SERVER, &[QUICK_TIMEOUT]).await;
    node.mock("hang").await;
    node.not_ready("the whole driver gives no answer").await;
    node.unhealthy(&[0, 1, 2, 3, 4, 5, 6, 7]).await;
    assert!(
        node.status().await["chips"]
            .as_array()
            .unwrap()
            .iter()
            .all(|chip| chip["must_leave"] == false)
    );
    assert_eq!(node.get("/healthz").await.0, 200);
    node.mock("mend").await;
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn a_frozen_probe_is_replaced() {
    let node = Node::running(SERVER, &[QUICK_TIMEOUT]).await;
    let frozen = node.probes()[0];
    signal(frozen, Signal::SIGSTOP);
    eventually("its end", async || (!node.probes().contains(&frozen)).then_some(())).await;
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn a_stall_of_the_agent_itself_costs_no_healthy_chip_and_hides_no_hung_one() {
    let node = Node::running(SERVER, &[QUICK_TIMEOUT]).await;
    signal(node.pid(), Signal::SIGSTOP);
    // Not a wait: it is the stall, and outlasts the time-out.
    tokio::time::sleep(Duration::from_secs(3)).await;
    node.mock("hang 4").await;
    signal(node.pid(), Signal::SIGCONT);
    node.unhealthy(&[4]).await;
    assert_eq!(node.log().matches("chip withheld").count(), 1);
    assert!(node.log().contains("the agent did not get to run"));
}

#[tokio::test]
async fn kubelet_notices_nothing_of_a_driver_crash() {
    let node = Node::running(SERVER, &[]).await;
    node.mock("raise 7 80E18402").await;
    node.unhealthy(&[7]).await;
    for crashes in [1.0, 2.0] {
        node.mock("crash").await;
        node.metrics_when("a new probe", |page| {
            page.node("npu_agent_probe_restarts_total") == Some(crashes)
        })
        .await;
    }
    assert!(node.log().contains("SIGSEGV"));
    assert_eq!(node.history(), [vec![], vec![7]]);
    node.mock("raise 0 80E18000 --once").await;
    node.kubelet_sees("the event", |view| view.lists.len() >= 3).await;
    assert_eq!(node.history()[2], [0, 7], "the new probe has subscribed");
}

#[tokio::test]
async fn a_driver_that_keeps_crashing_withholds_chips_until_it_stops() {
    let node = Node::running(SERVER, &[QUICK_TIMEOUT]).await;
    node.mock("crash --always").await;
    node.unhealthy(&[0, 1, 2, 3, 4, 5, 6, 7]).await;
    node.not_ready("SIGSEGV").await;
    node.mock("mend").await;
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn a_slow_driver_is_not_a_sick_chip() {
    let node = Node::running(SERVER, &[]).await;
    node.mock("slow 300ms").await;
    node.polls(3).await;
    node.mock("raise 2 80E18402 --no-event").await;
    node.unhealthy(&[2]).await;
    assert_eq!(node.history(), [vec![], vec![2]]);
}

#[tokio::test]
async fn a_slow_successor_takes_over_only_once_it_has_heard_from_the_chips() {
    let node = Node::running(SERVER, &["--answer-timeout=3s"]).await;
    node.mock("slow 500ms").await;
    node.mock("drop 3").await;
    node.metrics_when("a new probe", |page| {
        page.node("npu_agent_probe_restarts_total") > Some(0.0)
    })
    .await;
    node.polls(2).await;
    assert_eq!(node.history(), [vec![], vec![3]]);
}

#[tokio::test]
async fn a_chip_that_drops_while_the_driver_crashes_is_withheld_at_once() {
    let node = Node::running(SERVER, &["--answer-timeout=1h"]).await;
    node.machine
        .update(|state| {
            state.crash.count += 1;
            state.chips.get_mut(&2).unwrap().presence = npu_hal_mock::Presence::Absent;
        })
        .unwrap();
    node.unhealthy(&[2]).await;
}

#[tokio::test]
async fn a_stuck_card_controller_keeps_no_chip_from_work() {
    let mut node = Node::new(SERVER);
    node.mock("hang --call elabel").await;
    node.start(&[]);
    node.unhealthy(&[]).await;
}
