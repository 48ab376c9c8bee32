//! The reset through the server's controller, and resets that are cut short with dies off the bus.

use nix::sys::signal::Signal;

use crate::node::*;
use crate::repair::{QUICK, outcome, repairing, resets};

const A3: &str = "atlas-900-a3";
const GROUP: [u32; 4] = [2, 3, 10, 11];

fn made(node: &Node) -> Vec<(Vec<u32>, bool)> {
    resets(node).into_iter().map(|reset| (reset.chips, reset.out_of_band)).collect()
}

async fn off_bus(node: &Node, expected: &[u32]) {
    eventually(&format!("{expected:?} to be off the bus"), async || {
        let chips = node.machine.state().unwrap().chips.into_iter();
        let off = chips.filter(|(_, chip)| chip.off_bus).map(|(id, _)| id);
        off.eq(expected.iter().copied()).then_some(())
    })
    .await;
}

#[tokio::test]
async fn an_a3_falls_back_to_one_pass_out_of_band() {
    let node = repairing(A3, &QUICK).await;
    node.mock("cure 3 out-of-band").await;
    node.mock("raise 3 80E18000").await;
    outcome(&node, 3, "succeeded").await;
    assert_eq!(made(&node), [(GROUP.to_vec(), false), (GROUP.to_vec(), true)]);
    let steps: Vec<_> =
        node.calls().into_iter().filter(|call| call.starts_with("dcmi_set_")).collect();
    assert_eq!(
        steps[1..],
        ["dcmi_set_device_pre_reset", "dcmi_set_device_reset", "dcmi_set_device_rescan"]
    );
}

#[tokio::test]
async fn the_fallback_runs_when_chips_do_not_boot_after_the_in_band_reset() {
    let fall_back = async |machine, group: &[u32]| {
        let node = repairing(machine, &[QUICK[0], QUICK[1], "--boot-timeout=6s"]).await;
        node.mock("cure 3 out-of-band").await;
        node.mock("drop 3").await;
        outcome(&node, 3, "succeeded").await;
        assert_eq!(made(&node), [(group.to_vec(), false), (group.to_vec(), true)]);
    };
    tokio::join!(fall_back(A3, &GROUP), fall_back("atlas-850", &[3]));
}

#[tokio::test]
async fn boards_that_refuse_the_fallback_are_not_asked_for_it() {
    for (machine, usual, refusing) in
        [(A3, "0x18", "0x15"), ("atlas-850", "0x21", "0x40"), ("atlas-850", "0x21", "0x48")]
    {
        let mut node = Node::bare(&machine_file(machine).replace(usual, refusing));
        node.kubelet.start().unwrap();
        for change in ["boot-time 100ms", "cure 3 out-of-band", "raise 3 80E18000"] {
            node.mock(change).await;
        }
        node.start(&QUICK);
        outcome(&node, 3, "failed").await;
        assert!(!node.calls().iter().any(|call| call.contains("outband")), "{refusing}");
    }
}

/// An agent whose out-of-band reset hangs, with the group off the bus.
async fn hung_before_rescan(flags: &[&str]) -> Node {
    let node = repairing(A3, flags).await;
    for change in ["hang --call set_device_rescan", "cure 3 out-of-band", "raise 3 80E18000"] {
        node.mock(change).await;
    }
    let reached = async || (node.count_calls("dcmi_set_device_rescan") > 0).then_some(());
    eventually("the rescan", reached).await;
    off_bus(&node, &GROUP).await;
    node
}

#[tokio::test]
async fn dies_that_a_stopped_agent_left_off_the_bus_are_rescanned_by_the_next() {
    let resume = async |signal| {
        let mut node = hung_before_rescan(&QUICK).await;
        node.stop(signal).await;
        // Its link is not up yet, so the first rescans succeed and do not find it.
        node.mock("late 10 1h").await;
        node.start(&QUICK);
        off_bus(&node, &[10]).await;
        node.mock("late 10 0s").await;
        off_bus(&node, &[]).await;
        node.unhealthy(&[]).await;
        assert_eq!(resets(&node).len(), 2);
    };
    tokio::join!(resume(Signal::SIGKILL), resume(Signal::SIGTERM));
}

#[tokio::test]
async fn dies_are_rescanned_after_a_time_out_or_a_crash_of_the_probe() {
    let time_out = async {
        let node = hung_before_rescan(&[QUICK[0], QUICK[1], "--boot-timeout=4s"]).await;
        off_bus(&node, &[]).await;
        node.unhealthy(&[]).await;
    };
    let crash = async {
        let node = hung_before_rescan(&QUICK).await;
        node.probes().into_iter().for_each(|probe| signal(probe, Signal::SIGKILL));
        off_bus(&node, &[]).await;
        node.unhealthy(&[]).await;
    };
    tokio::join!(time_out, crash);
}

#[tokio::test]
async fn an_in_band_reset_that_is_cut_short_is_rescanned_too_until_that_works() {
    let mut node = repairing(A3, &QUICK).await;
    node.mock("hang --call set_device_reset --after").await;
    node.mock("raise 3 80E18000").await;
    eventually("the reset", async || resets(&node).pop()).await;
    node.stop(Signal::SIGKILL).await;
    node.mock("fail --call hot_reset_atomic").await;
    node.start(&QUICK);
    node.problem("may be off the bus since a reset, and the rescan fails").await;
    node.stop(Signal::SIGKILL).await;

    node.start(&QUICK);
    node.problem("may be off the bus since a reset, and the rescan fails").await;
    off_bus(&node, &GROUP).await;
    node.mock("mend").await;
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn sigterm_lets_a_short_reset_finish() {
    let mut node = repairing("atlas-300i-a2", &QUICK).await;
    node.mock("raise 1 80E18000").await;
    off_bus(&node, &[1]).await;
    node.stop(Signal::SIGTERM).await;
    off_bus(&node, &[]).await;
}
