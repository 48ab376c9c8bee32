//! What must survive a restart. This is the state file's format: a change needs a default for old
//! files, or a new version and a migration.

use std::sync::Arc;
use std::time::Duration;

use npu_hal::{Device, Partition};
use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::contact::LivenessState;
use super::escalation::Escalations;
use super::faults::Faults;
use super::holds::ClusterOverrides;
use super::leasing::AllocationState;
use super::occupancy::Leftovers;
use super::offences::RepeatFaults;
use super::repair::Repair;
use super::time::Clocks;
use super::{IdMappings, Timestamp};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub(super) alarms: super::NodeAlarms,
    pub(super) chips: Vec<Remembered>,
    pub(super) repair: Option<Repair>,
    pub(super) grants: IdMappings,
    #[serde(skip_serializing_if = "Books::is_empty")]
    pub(super) books: AllocationState,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Remembered {
    pub device: Arc<Device>,
    pub doubts: LivenessState,
    pub leftovers: Leftovers,
    pub hung_since: Option<Timestamp>,
    pub record: Record,
    /// So that a chip that does not answer at start keeps its partitions' ids.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub partitions: Vec<Arc<Partition>>,
}

/// What has happened to a chip, and what has been decided about it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    pub faults: Faults,
    pub ports: super::port_faults::PortFaults,
    pub escalations: Escalations,
    pub offences: RepeatFaults,
    pub budget: Budget,
    pub cordon: Option<Cordon>,
    pub holds: ClusterOverrides,
}

impl Record {
    /// Lifts separations and clears counts. Cordons stay.
    pub fn release(&mut self) {
        self.escalations.release();
        self.holds.release();
        (self.offences, self.budget) = Default::default();
    }

    pub fn cordoned(&self) -> bool {
        self.cordon.is_some() || self.holds.cordon.is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Cordon {
    pub since: Timestamp,
    pub note: Option<String>,
}

impl Memory {
    /// Brings what was stored `then` up to `now`, and returns the time that has surely passed.
    pub fn resume(&mut self, then: &Clocks, now: &Clocks) -> Duration {
        if then.boot_id == now.boot_id && then.uptime_ms <= now.uptime_ms {
            return Duration::from_millis(now.uptime_ms - then.uptime_ms);
        }
        let by_wall = now.unix_ms.saturating_sub(then.unix_ms);
        let measured = now.uptime_ms.min(by_wall);
        self.rebooted(Duration::from_millis(by_wall - measured));
        Duration::from_millis(measured)
    }

    /// The host has rebooted. `unmeasured` is the time that only the wall clock says has passed.
    ///
    /// That clock may be wrong, so it may age counts, which can only spare a chip, and may not
    /// advance release clocks, which could return a sick one.
    pub(super) fn rebooted(&mut self, unmeasured: Duration) {
        (self.repair, self.alarms) = Default::default();
        // No call is running any more, and one that returned may be replayed by the driver.
        self.books.made.iter_mut().for_each(|made| made.making = false);
        for chip in &mut self.chips {
            (chip.doubts, chip.leftovers, chip.hung_since) =
                (LivenessState::after_reboot(), Leftovers::default(), None);
            chip.partitions.clear();
            chip.record.ports = Default::default();
            chip.record.escalations.age_counts(unmeasured);
            chip.record.offences.age_counts(unmeasured);
            chip.record.budget.age(unmeasured);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.chips.is_empty()
    }

    /// Whether time matters to anything here.
    pub fn has_clocks(&self) -> bool {
        let timeless = |record: &Record| {
            Record { faults: record.faults.clone(), ..Record::default() } == *record
        };
        self.chips.iter().any(|chip| !timeless(&chip.record) || chip.record.faults.any())
    }
}
