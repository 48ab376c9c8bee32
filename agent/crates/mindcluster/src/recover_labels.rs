//! The `-Recover` and `-NetworkRecover` node labels.
//!
//! With auto-stowing off, a chip that has recovered is listed in one of them, and stays out of
//! service until an operator deletes it from the label.

use std::collections::BTreeMap;

use npu_agent_model::{Cause, OperatorEdit, Snapshot};
use npu_hal::Device;

use crate::product::is_training_chip;

/// For each label, the physical ids in it and when each began to wait, in Unix milliseconds. This is
/// written together with the labels, so that an id that an operator has deleted can be told from
/// one that the agent has yet to write.
pub type LastApplied = BTreeMap<String, BTreeMap<u32, u64>>;

/// One chip's state with regard to one of the two labels.
struct Entry<'a> {
    device: &'a Device,
    network: bool,
    label: String,
    /// `None` if the chip is not waiting.
    waiting_since: Option<u64>,
}

fn entries(snapshot: &Snapshot) -> Vec<Entry<'_>> {
    let mut entries = Vec::new();
    for chip in snapshot.chips.iter().filter(|chip| is_training_chip(&chip.device)) {
        for (network, suffix) in [(false, "Recover"), (true, "NetworkRecover")] {
            let cause = Cause::Awaiting { network };
            let reason = chip.reasons.iter().find(|reason| reason.cause == cause);
            entries.push(Entry {
                device: &chip.device,
                network,
                label: format!("{}-{suffix}", chip.device.resource),
                waiting_since: reason.map(|reason| reason.since.unix_ms),
            });
        }
    }
    entries
}

/// The chips that are waiting. A label without any is there too, so that it gets deleted.
pub fn waiting(snapshot: &Snapshot) -> LastApplied {
    let mut labels = LastApplied::new();
    for entry in entries(snapshot) {
        let ids = labels.entry(entry.label).or_default();
        if let Some(since) = entry.waiting_since {
            ids.insert(entry.device.physical.0, since);
        }
    }
    labels
}

/// A label's value, such as `0.3`. `None` deletes the label.
pub fn value(ids: &BTreeMap<u32, u64>) -> Option<String> {
    if ids.is_empty() {
        return None;
    }
    let ids: Vec<_> = ids.keys().map(u32::to_string).collect();
    Some(ids.join("."))
}

/// The ids that somebody else has added to the labels, or deleted from them.
pub fn edits(
    labels: &BTreeMap<String, String>,
    written: &LastApplied,
    snapshot: &Snapshot,
) -> Vec<OperatorEdit> {
    let mut edits = Vec::new();
    for Entry { device, network, label, waiting_since } in entries(snapshot) {
        let physical = device.physical.0;
        let has_chip = |ids: &String| ids.split('.').any(|id| id.parse() == Ok(physical));
        let listed = labels.get(&label).is_some_and(has_chip);
        let written_since = written.get(&label).and_then(|ids| ids.get(&physical)).copied();
        let added = listed && written_since.is_none() && waiting_since.is_none();
        let deleted = !listed && written_since.is_some() && written_since == waiting_since;
        if added || deleted {
            edits.push(OperatorEdit::Awaiting { chip: device.id.clone(), network, held: listed });
        }
    }
    edits
}
