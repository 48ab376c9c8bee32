//! With auto-stowing off, a recovered chip waits in a node label until an operator deletes it.

use std::collections::BTreeMap;

use super::trains;
use npu_agent_model::{Cause, ChipView, Snapshot, OperatorEdit};

/// For each label, when the wait of each physical id in it began. It is written beside the labels,
/// so that a deletion can be told from a label that we have yet to write.
pub type LastApplied = BTreeMap<String, BTreeMap<u32, u64>>;

fn slots(snapshot: &Snapshot) -> impl Iterator<Item = (&ChipView, bool, String, Option<u64>)> {
    snapshot.chips.iter().filter(|chip| trains(&chip.device)).flat_map(|chip| {
        [(false, "Recover"), (true, "NetworkRecover")].map(|(network, suffix)| {
            let waiting = chip.reasons.iter().find(|it| it.cause == Cause::Awaiting { network });
            (
                chip,
                network,
                format!("{}-{suffix}", chip.device.resource),
                waiting.map(|it| it.since.unix_ms),
            )
        })
    })
}

/// Every label is in it, the ones to delete too.
pub fn waiting(snapshot: &Snapshot) -> LastApplied {
    let mut receipt = LastApplied::new();
    for (chip, _, label, since) in slots(snapshot) {
        receipt
            .entry(label)
            .or_default()
            .extend(since.map(|since| (chip.device.physical.0, since)));
    }
    receipt
}

pub fn value(ids: &BTreeMap<u32, u64>) -> Option<String> {
    (!ids.is_empty()).then(|| ids.keys().map(u32::to_string).collect::<Vec<_>>().join("."))
}

pub fn edits(
    labels: &BTreeMap<String, String>,
    written: &LastApplied,
    snapshot: &Snapshot,
) -> Vec<OperatorEdit> {
    let edit = |(chip, network, label, since): (&ChipView, bool, String, Option<u64>)| {
        let physical = chip.device.physical.0;
        let listed = labels
            .get(&label)
            .is_some_and(|ids| ids.split('.').any(|id| id.parse() == Ok(physical)));
        let written = written.get(&label).and_then(|ids| ids.get(&physical)).copied();
        let changed = if listed {
            written.is_none() && since.is_none()
        } else {
            written.is_some() && written == since
        };
        changed.then(|| OperatorEdit::Awaiting { chip: chip.device.id.clone(), network, held: listed })
    };
    slots(snapshot).filter_map(edit).collect()
}
