//! Which kind of machine the node's labels were written for.

use std::collections::BTreeSet;

use npu_agent_model::{Cause, ChipView, Snapshot};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    simulated: bool,
    /// Such as `910B3`.
    chips: BTreeSet<String>,
    board: Option<String>,
}

impl Machine {
    /// `None` until all chips are known.
    pub fn of(snapshot: &Snapshot, simulated: bool) -> Option<Self> {
        let identities = || snapshot.chips.iter().map(|chip| &chip.device.identity);
        snapshot.complete.then(|| Self {
            simulated,
            chips: identities().map(|identity| identity.name.clone()).collect(),
            board: identities().find_map(|identity| identity.board.clone()),
        })
    }

    /// A board that could not be read this time is not another board.
    pub fn is_like(&self, other: &Self) -> bool {
        let boards = self.board.as_ref().zip(other.board.as_ref());
        self.simulated == other.simulated
            && self.chips == other.chips
            && boards.is_none_or(|(one, other)| one == other)
    }
}

/// Leaves out the models of which every chip is missing, if the node has others. They were taken
/// out, and stay in the snapshot only until an operator releases them.
pub fn without_removed_models(mut snapshot: Snapshot) -> Snapshot {
    let is_present =
        |chip: &&ChipView| chip.reasons.iter().all(|reason| reason.cause != Cause::Missing);
    let present: BTreeSet<_> = snapshot
        .chips
        .iter()
        .filter(is_present)
        .map(|chip| chip.device.identity.name.clone())
        .collect();
    if !present.is_empty() {
        snapshot.chips.retain(|chip| present.contains(&chip.device.identity.name));
    }
    snapshot
}
