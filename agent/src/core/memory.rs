//! What must survive a restart. This is the state file's format: a change needs a default for old
//! files, or a new version and a migration.

use std::sync::Arc;
use std::time::Duration;

use npu_hal::Device;
use serde::{Deserialize, Serialize};

use super::Stamp;
use super::budget::Budget;
use super::contact::Doubts;
use super::escalation::Escalations;
use super::faults::Faults;
use super::occupancy::Leftovers;
use super::offences::Offences;
use super::repair::Repair;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub(super) chips: Vec<Remembered>,
    pub(super) repair: Option<Repair>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Remembered {
    pub device: Arc<Device>,
    pub doubts: Doubts,
    pub leftovers: Leftovers,
    pub hung_since: Option<Stamp>,
    pub record: Record,
}

/// What has happened to a chip, and what has been decided about it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    pub faults: Faults,
    pub escalations: Escalations,
    pub offences: Offences,
    pub budget: Budget,
    pub cordon: Option<Cordon>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Cordon {
    pub since: Stamp,
    pub note: Option<String>,
}

impl Memory {
    /// The host has rebooted. `unmeasured` is the time that only the wall clock says has passed.
    ///
    /// That clock may be wrong, so it may age counts, which can only spare a chip, and may not
    /// advance release clocks, which could return a sick one.
    pub fn rebooted(&mut self, unmeasured: Duration) {
        self.repair = None;
        for chip in &mut self.chips {
            (chip.doubts, chip.leftovers, chip.hung_since) =
                (Doubts::after_reboot(), Leftovers::default(), None);
            chip.record.escalations.age_counts(unmeasured);
            chip.record.offences.age_counts(unmeasured);
        }
    }

    /// Whether time matters to anything here.
    pub fn has_clocks(&self) -> bool {
        self.chips.iter().any(|Remembered { record, .. }| {
            record.escalations != Escalations::default() || record.offences != Offences::default()
        })
    }
}
