//! Chips that come and go. The library lists only those that were ready when it was initialised.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::doctor::doctor;
use crate::node::*;
use crate::repair::{QUICK, outcome, repairing, resets, waits_because};

const A3: &str = "atlas-900-a3";
/// A lost chip is reset once it has been gone for the boot time-out.
const RESET_LOST: [&str; 3] = [QUICK[0], QUICK[1], "--boot-timeout=6s"];

fn chips_reset(node: &Node) -> Vec<Vec<u32>> {
    resets(node).into_iter().map(|reset| reset.chips).collect()
}

async fn single_die_a3(flags: &[&str]) -> Node {
    let mut node = Node::bare(&(machine_file(A3).to_owned() + "single-die: true\n"));
    node.kubelet.start().unwrap();
    node.mock("boot-time 400ms").await;
    node.start(flags);
    node.unhealthy(&[]).await;
    node
}

#[tokio::test]
async fn a_lost_chip_is_reset_by_the_probe_that_can_still_address_it() {
    let reset = async |machine, chip: u32, group: &[u32]| {
        let node = repairing(machine, &RESET_LOST).await;
        // Each reading of a dead chip can wait a minute.
        node.mock(&format!("hang {chip} --call utilization")).await;
        node.mock(&format!("drop {chip}")).await;
        node.successor().await;
        outcome(&node, chip, "succeeded").await;
        node.unhealthy(&[]).await;
        assert_eq!(chips_reset(&node), [group], "{machine}");
        assert!(node.history().concat().iter().all(|chip| group.contains(chip)), "{machine}");
    };
    tokio::join!(
        reset(SERVER, 3, &[0, 1, 2, 3, 4, 5, 6, 7]),
        reset("atlas-300i-duo", 2, &[2, 3]),
        reset(A3, 4, &[4, 5, 12, 13]),
        reset("atlas-850", 1, &[1]),
    );
}

#[tokio::test]
async fn a_chip_that_is_silent_before_it_is_lost_is_reset_too() {
    let node =
        repairing("atlas-800i-a2", &[QUICK[0], QUICK[1], RESET_LOST[2], QUICK_TIMEOUT]).await;
    node.mock("hang 4").await;
    node.mock("drop 4").await;
    node.successor().await;
    node.machine.update(|state| state.troubles.clear()).unwrap();
    outcome(&node, 4, "succeeded").await;
    assert_eq!(chips_reset(&node), [[4]]);
}

#[tokio::test]
async fn the_sibling_of_a_lost_die_keeps_its_readings_and_the_old_probe_ends_once_both_are_back() {
    let node = Node::running(A3, &[]).await;
    node.mock("drop 4").await;
    node.successor().await;
    node.mock("add-process 5 4242").await;
    node.status_when("a new reading", |status| status["chips"][5]["readings"]["pids"][0] == 4242)
        .await;
    node.mock("raise 5 80E18000 --once").await;
    node.unhealthy(&[4, 5]).await;
    node.unhealthy(&[4]).await;
    assert_eq!(node.history(), [vec![], vec![4], vec![4, 5], vec![4]]);

    node.mock("mend").await;
    node.unhealthy(&[]).await;
    // The other one reads the switches.
    eventually("one probe for the chips", async || (node.probes().len() == 2).then_some(())).await;
}

#[tokio::test]
async fn a_late_chip_is_found_while_another_is_lost_and_that_one_is_still_reset() {
    let mut node = Node::new("atlas-350");
    node.remove_tool();
    node.mock("boot-time 400ms").await;
    node.mock("drop 1").await;
    node.start(&RESET_LOST);
    node.unhealthy(&[1]).await;
    node.mock("drop 6").await;
    node.mock("mend 1").await;
    node.unhealthy(&[6]).await;
    outcome(&node, 6, "succeeded").await;
    assert_eq!(chips_reset(&node), [[6]]);
}

#[tokio::test]
async fn an_unlisted_chip_blocks_only_the_reset_groups_that_it_may_be_in() {
    // The unlisted chip, a faulty one that may share its group, and one that does not.
    let block = async |machine, unlisted: u32, near: u32, far: u32, group: &[u32]| {
        let mut node = Node::new(machine);
        node.mock("boot-time 400ms").await;
        node.mock(&format!("drop {unlisted}")).await;
        node.mock(&format!("raise {near} 80E18000")).await;
        node.start(&QUICK);
        waits_because(&node, near as usize, "the driver does not list").await;
        node.mock(&format!("raise {far} 80E18000")).await;
        outcome(&node, far, "succeeded").await;
        assert_eq!(chips_reset(&node), [group], "{machine}");
    };
    tokio::join!(block(A3, 4, 12, 3, &[2, 3, 10, 11]), block("atlas-300i-duo", 2, 3, 5, &[4, 5]));
}

#[tokio::test]
async fn a_dead_die_that_the_library_lists_as_chip_0_does_not_misdirect_a_reset() {
    let mut node = single_die_a3(&QUICK).await;
    node.mock("drop 4").await;
    node.successor().await;
    node.mock("raise 0 80E01801").await;
    outcome(&node, 0, "succeeded").await;
    assert_eq!(chips_reset(&node), [[0, 1, 8, 9]]);

    // Now no process has an address for the die, and a reset of its card would hit chip 0.
    node.stop(Signal::SIGTERM).await;
    node.mock("raise 5 80E18000").await;
    node.start(&QUICK);
    waits_because(&node, 5, "the driver does not list Ascend910-4").await;
    assert_eq!(node.status().await["chips"][0]["card_id"], 0);
    assert_eq!(resets(&node).len(), 1);
}

#[tokio::test]
async fn a_dead_die_is_not_taken_for_chip_0_when_that_chips_card_is_out_too() {
    let mut node = single_die_a3(&[]).await;
    node.stop(Signal::SIGTERM).await;
    for chip in [0, 1, 4] {
        node.mock(&format!("drop {chip}")).await;
    }
    node.start(&[]);
    node.unhealthy(&[0, 1, 4]).await;
    node.reasons(0, &["missing"]).await;
}

#[tokio::test]
async fn a_reset_is_not_made_at_an_address_that_now_reaches_another_chip() {
    // Healthy chips answer alike, so only the periodic description would show the change.
    let node = repairing("atlas-800i-a2", &["--reset-idle=100ms", "--poll-interval=1s"]).await;
    let described = async || (node.count_calls("dcmi_get_card_elabel_v2") == 8).then_some(());
    eventually("each chip's full description", described).await;
    node.mock("rotate-ids 2").await;
    let accepted = async || node.output("reset 0").await.status.success().then_some(());
    eventually("the node to be known idle", accepted).await;
    outcome(&node, 0, "called_off").await;
    assert_eq!(resets(&node), []);
}

#[tokio::test]
async fn a_fault_goes_to_the_right_chip_after_the_logical_ids_have_changed() {
    for how in ["", " --no-event"] {
        let node = Node::running(SERVER, &[]).await;
        node.mock("drop 2").await;
        node.unhealthy(&[2]).await;
        node.machine
            .update(|state| {
                state.id_rotation = 2;
                state.chips.get_mut(&2).unwrap().presence = npu_hal_mock::Presence::Up;
            })
            .unwrap();
        node.mock(&format!("raise 6 80E01801{how}")).await;
        node.unhealthy(&[6]).await;
        assert!(node.history().concat().iter().all(|chip| [2, 6].contains(chip)), "{how}");
        node.status_when("the new ids", |status| status["chips"][6]["logical_id"] == 0).await;
    }
}

#[tokio::test]
async fn an_event_alone_goes_to_the_right_chip_though_no_poll_saw_the_ids_change() {
    let node = Node::running(SERVER, &["--poll-interval=30m", "--answer-timeout=1h"]).await;
    node.mock("rotate-ids 2").await;
    node.mock("raise 6 80E01801 --once").await;
    node.unhealthy(&[6]).await;
    assert_eq!(node.history(), [vec![], vec![6]]);
}

#[tokio::test]
async fn a_chip_that_is_not_ready_at_first_start_is_missing_until_it_is_up() {
    for (machine, out) in [
        (SERVER, &[2][..]),
        ("atlas-300i-duo", &[2]),
        (A3, &[2, 3]),
        ("atlas-850", &[2]),
        ("atlas-350", &[2]),
    ] {
        let mut node = Node::new(machine);
        node.mock("late 2 1h").await;
        doctor(&node, &[]).await.has("chips", "fail", &["2", "booting, resetting or off the bus"]);
        node.start(&[]);
        node.unhealthy(out).await;
        let status = node.reasons(2, &["missing"]).await;
        assert_eq!(status["chips"][2]["logical_id"], if machine == "atlas-850" { 6 } else { 2 });
        node.mock("late 2 200ms").await;
        node.unhealthy(&[]).await;
        node.status_when("no problem", |status| status["problems"][0] == Value::Null).await;
        assert!(node.history().concat().iter().all(|chip| out.contains(chip)), "{machine}");
    }
}

#[tokio::test]
async fn a_released_chip_that_never_came_up_stays_forgotten_until_it_does() {
    let mut node = Node::new("atlas-350");
    node.mock("drop 2").await;
    node.start(&[]);
    node.unhealthy(&[2]).await;
    assert!(node.succeed("release 2").await.contains("is forgotten"));
    let inits = node.count_calls("dcmiv2_init");
    let two_more = async || (node.count_calls("dcmiv2_init") >= inits + 2).then_some(());
    eventually("more probes", two_more).await;
    assert!(node.succeed("status").await.starts_with("7 of 7 chips offered"));
    node.problem("1 of the driver's cards or chips cannot be identified").await;
    node.mock("mend").await;
    node.unhealthy(&[]).await;
}
