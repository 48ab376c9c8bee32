//! Fuzzes the state file. Whatever can be read from a file must let the core run, be shown, and be
//! stored again. This is the lowest crate that has both the core and every way to show it.

mod node;
mod salvage;
mod seeds;

use std::collections::BTreeSet;
use std::sync::Arc;

use node::Node;
use npu_agent_engine::clock::{self, Clock};
use npu_agent_fuzz::{choose, join, json, run, target};
use npu_agent_mindcluster::{device_info, node_info};
use npu_agent_model::{Cause, Mode, Snapshot};
use npu_agent_state::{Clocks, Decoded, PersistedState, Salvaged, StateFile, VERSION};
use proptest::prelude::*;
use proptest::sample::select;
use seeds::{busy_state, repairing_state};
use tokio::sync::watch;

use crate::metrics;
use crate::status::{Status, table};

const MODES: [Mode; 4] =
    [Mode::Chips, Mode::SoftShares, Mode::Cores, Mode::Claims { partitions: true }];

/// Renders a snapshot in every format.
fn show(snapshot: Arc<Snapshot>, node: &Node) {
    let known_as = BTreeSet::from_iter(snapshot.chips.iter().map(|chip| &chip.kubelet_id));
    assert_eq!(known_as.len(), snapshot.chips.len(), "two chips have one id");
    for resource in snapshot.resources() {
        let ids = Vec::from_iter(snapshot.units(resource).map(|unit| unit.id));
        assert_eq!(BTreeSet::from_iter(&ids).len(), ids.len(), "kubelet is offered an id twice");
    }
    let vendors = npu_agent_mindcluster::view(&snapshot);
    device_info::render(&vendors, &Default::default(), 0);
    for alarms in vendors.alarms.values() {
        node_info::render(alarms, false);
    }

    let mut reader = node.reader.clone();
    reader.snapshot = watch::channel(snapshot).1;
    reader.clock = Clock::new(node.now.at - clock::uptime());
    let status = Status::gather(&reader);
    let table = table::render(&status);
    assert!(!table.contains(|c: char| c.is_control() && c != '\n'), "{table:?}");
    metrics::render(&reader);
}

fn read(text: impl AsRef<[u8]>) -> Option<Salvaged> {
    match StateFile::decode(text.as_ref(), &Clocks::default()) {
        Decoded::Intact(read) => Some(read),
        Decoded::Newer { readable, .. } | Decoded::Damaged { readable, .. } => readable,
    }
}

/// A chip that the file has once, and with a cordon, is still cordoned.
fn check_cordons(state: &PersistedState, snapshot: &Snapshot) {
    for chip in &snapshot.chips {
        let stored = state.chips.iter().filter(|stored| stored.device.id == chip.device.id);
        if let [stored] = Vec::from_iter(stored)[..]
            && stored.record.cordon.is_some()
        {
            let mut causes = chip.reasons.iter().map(|reason| &reason.cause);
            assert!(causes.any(|cause| matches!(cause, Cause::Cordon { .. })), "a cordon is lost");
        }
    }
}

/// Starts an agent on the state, and returns whether any of it could be read.
fn runs_on(text: impl AsRef<[u8]>, mode: Mode, rebooted: bool, described: bool) -> bool {
    let Some(Salvaged { mut file, dropped }) = read(text) else { return false };
    assert!(dropped.iter().all(|place| !place.contains(char::is_control)), "{dropped:?}");
    let (boot_id, uptime_ms) = if rebooted { ("boot-1", 60_000) } else { ("boot-0", 2000) };
    let clocks = Clocks { boot_id: boot_id.into(), uptime_ms, unix_ms: 1 << 41 };
    let at = file.resume(&clocks);
    let mut node = Node::start(mode, file.state.clone(), at);
    check_cordons(&file.state, &node.after(0));
    // What was restored is shown even if the driver never opens.
    show(node.after(10), &node);
    // A chip that was silent must be healthy for a while before it is offered.
    for _ in 0..3 {
        node.open_driver(described);
        node.after(3);
    }
    node.lease(["a", "c"]);
    node.inject_faults();
    show(node.after(1), &node);
    node.after(61);
    node.after(200_000);

    let file = StateFile {
        version: VERSION,
        moment: node.now.at,
        state: node.state,
        written: clocks,
        ..file
    };
    let stored = StateFile::decode(&file.encode().unwrap(), &file.written);
    let Decoded::Intact(Salvaged { file: again, dropped }) = stored else { panic!("not intact") };
    assert_eq!(dropped, Vec::<String>::new());
    assert_eq!((again.state, again.policy, again.moment), (file.state, file.policy, file.moment));
    true
}

#[test]
fn a_state_that_opens_runs_on_and_is_stored_again_unchanged() {
    let states = json(vec![busy_state(), repairing_state()]);
    run(
        200,
        (states, select(&MODES), any::<[bool; 2]>()),
        |(text, mode, [rebooted, described])| runs_on(&text, mode, rebooted, described),
    );
}

/// `tests/fuzz/run` adds the released state files to the seeds.
#[test]
fn fuzz_target() {
    let with_checksum = serde_json::from_value::<StateFile>(repairing_state()).unwrap().encode();
    let mut seeds = vec![with_checksum.unwrap()];
    for state in [busy_state(), repairing_state()] {
        for mode in 0..MODES.len() as u8 {
            seeds.push(join(&[state.to_string().as_bytes(), &[mode, 0, 0]]));
        }
    }
    target(60, seeds, |[file, choices]| {
        let (rebooted, described) =
            (choose(choices, 1, &[false, true]), choose(choices, 2, &[true, false]));
        runs_on(file, choose(choices, 0, &MODES), rebooted, described)
    });
}

#[test]
fn the_largest_time_and_counts_stop_nothing() {
    let (state, most) = (busy_state().to_string(), u64::from(u32::MAX));
    for (name, usual, largest, mode) in [
        ("moment", 2000, i64::MAX as u64, Mode::Chips),
        ("splittable_cores", 8, most, Mode::Cores),
        ("cores", 2, most, Mode::Cores),
        ("percent", 30, most, Mode::SoftShares),
        ("memory_mib", 100, u64::MAX, Mode::SoftShares),
        ("failed_readings", 1, most, Mode::Chips),
    ] {
        let field = |value| format!("\"{name}\":{value}");
        let text = state.replace(&field(usual), &field(largest));
        assert!(text != state && runs_on(&text, mode, false, false), "{name}");
    }
}
