//! The agent asks the driver less about a chip with no work and no fault, and still misses nothing.

use std::time::Duration;

use npu_hal::{Assertion, Severity};

use crate::node::{ASCEND910, Node, SERVER, eventually};

pub const VNPUS: &str = "dcmi_get_device_info";
pub const HEALTH: &str = "dcmi_get_device_health";
const CODES: &str = "dcmi_get_device_errorcode_v2";
const MEMORY: &str = "dcmi_get_device_hbm_info";
const PHYSICAL_ID: &str = "dcmi_get_device_phyid_from_logicid";
const TEMPERATURE: &str = "dcmi_get_device_temperature";
/// The policy makes a chip with this code faulty, whatever its severity.
const HBM_ERROR: u32 = 0x80E0_1801;

/// How often `call` is made in the next 30 polls, for each time that `other` is.
pub async fn ratio(node: &Node, call: &str, other: &str) -> f64 {
    let before = node.calls().len();
    node.polls(30).await;
    let calls = node.calls().split_off(before);
    let count = |name| calls.iter().filter(|made| *made == name).count() as f64;
    count(call) / count(other)
}

async fn ratio_becomes(node: &Node, call: &str, other: &str, wanted: impl Fn(f64) -> bool) {
    eventually(&format!("another rate of {call}"), async || {
        wanted(ratio(node, call, other).await).then_some(())
    })
    .await;
}

async fn resting(machine: &str) -> Node {
    let node = Node::running(machine, &[]).await;
    ratio_becomes(&node, CODES, HEALTH, |ratio| ratio < 0.5).await;
    node
}

#[tokio::test]
async fn a_fault_with_neither_alarm_nor_event_is_found_and_lasts_until_it_clears() {
    let node = resting(SERVER).await;
    node.machine.raise(2, HBM_ERROR, Severity::Warning, false).unwrap();
    node.unhealthy(&[2]).await;
    node.polls(30).await;
    assert_eq!(node.history(), [vec![], vec![2]]);

    node.mock("clear 2 --no-event").await;
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn a_fault_with_an_event_and_no_alarm_is_not_ended_by_the_next_polls() {
    let node = resting(SERVER).await;
    node.machine.raise(2, HBM_ERROR, Severity::Warning, true).unwrap();
    node.unhealthy(&[2]).await;
    node.polls(30).await;
    assert_eq!(node.history(), [vec![], vec![2]]);
}

#[tokio::test]
async fn without_events_every_poll_reads_the_codes() {
    let mut node = Node::new(SERVER);
    node.mock("fail --call dcmi_subscribe_fault_event").await;
    node.start(&[]);
    node.unhealthy(&[]).await;
    node.polls(20).await;
    ratio_becomes(&node, CODES, HEALTH, |ratio| ratio > 0.9).await;
}

#[tokio::test]
async fn memory_is_read_more_often_while_chips_have_processes() {
    let node = resting(SERVER).await;
    ratio_becomes(&node, MEMORY, TEMPERATURE, |ratio| ratio < 0.5).await;
    for chip in 0..8 {
        node.mock(&format!("add-process {chip} 4242 --idle")).await;
    }
    ratio_becomes(&node, MEMORY, TEMPERATURE, |ratio| ratio > 0.8).await;
}

#[tokio::test]
async fn a_chosen_interval_also_holds_for_a_resting_chip() {
    // The shortest interval that can be chosen is 1 s. Here that is how often sensors are read.
    let flags = ["--poll-interval=200ms", "--metric-groups=hbm=1s"];
    let node = Node::running(SERVER, &flags).await;
    node.polls(12).await;
    ratio_becomes(&node, MEMORY, TEMPERATURE, |ratio| ratio > 0.7).await;
}

#[tokio::test]
async fn a_resting_chip_that_an_administrator_splits_is_no_longer_offered_whole() {
    let node = resting(SERVER).await;
    ratio_becomes(&node, VNPUS, HEALTH, |ratio| ratio < 0.1).await;
    node.mock("make-vnpu 3 vir05_1c_16g").await;
    node.offers(ASCEND910, 7).await;
}

#[tokio::test]
async fn a_storm_of_events_costs_few_driver_calls_and_hides_no_other_chips_event() {
    const STORM: usize = 400;
    const HARMLESS: u32 = 0x8081_8200;
    let mut node = Node::new(SERVER);
    node.machine.update(|state| state.latency = Duration::from_millis(20)).unwrap();
    node.start(&["--poll-interval=1s"]);
    node.unhealthy(&[]).await;
    node.polls(1).await;
    let confirmations = || node.calls().iter().filter(|call| *call == PHYSICAL_ID).count();
    let before = confirmations();
    for _ in 0..STORM {
        node.machine.emit(0, HARMLESS, Severity::Minor, Assertion::OneOff).unwrap();
    }
    // No poll lists this code, so only its event can make the chip faulty.
    node.machine.emit(3, HBM_ERROR, Severity::Major, Assertion::Raised).unwrap();
    node.unhealthy(&[3]).await;
    let made = confirmations() - before;
    assert!((2..STORM / 2).contains(&made), "{made} calls");
}
