//! What is stored about one chip.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use npu_agent_model::Moment;
use npu_hal::{Device, DeviceId, FaultCode, Partition};
use serde::{Deserialize, Serialize};

use crate::acceptance::TestRecord;
use crate::allocation::ChipUsage;
use crate::degradation::Finding;
use crate::health::{
    Boot, ClusterOverrides, Cordon, Escalations, Faults, LivenessState, PortFaults, RepeatFaults,
};
use crate::remediation::Budget;
use crate::values::Timestamp;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PersistedChip {
    pub device: Arc<Device>,
    #[serde(rename = "doubts")]
    pub liveness: LivenessState,
    #[serde(rename = "leftovers")]
    pub usage: ChipUsage,
    pub hung_since: Option<Timestamp>,
    /// By the kind of reason. A reboot keeps these, and the next readings confirm or end them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub degradation: BTreeMap<String, Finding>,
    pub record: Record,
    /// So that a chip that does not answer at start keeps the ids of its vNPUs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub partitions: Vec<Arc<Partition>>,
}

/// What has happened to a chip, and what has been decided about it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub faults: Faults,
    pub ports: PortFaults,
    pub escalations: Escalations,
    #[serde(rename = "offences")]
    pub repeat_faults: RepeatFaults,
    pub budget: Budget,
    pub cordon: Option<Cordon>,
    #[serde(rename = "holds")]
    pub overrides: ClusterOverrides,
    #[serde(skip_serializing_if = "TestRecord::is_empty")]
    pub tests: TestRecord,
}

/// A chip that is no longer in any slot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AbsentChip {
    pub die_id: String,
    /// Where it was last seen.
    pub slot: DeviceId,
    pub record: Record,
}

impl PersistedChip {
    pub fn new(device: Arc<Device>) -> Self {
        Self {
            device,
            liveness: LivenessState::default(),
            usage: ChipUsage::default(),
            hung_since: None,
            degradation: BTreeMap::new(),
            record: Record::default(),
            partitions: Vec::new(),
        }
    }

    /// Drops what a reboot ends, and moves counted faults and resets `age` into the past.
    pub(crate) fn rebooted(&mut self, age: Duration) {
        self.liveness = LivenessState { boot: Boot::Underway, ..LivenessState::default() };
        self.usage = ChipUsage::default();
        self.hung_since = None;
        self.partitions.clear();
        self.record.ports = PortFaults::default();
        self.record.age(age);
    }
}

impl Record {
    /// Moves counted faults and resets into the past.
    pub(crate) fn age(&mut self, age: Duration) {
        let Self { escalations, repeat_faults, budget, .. } = self;
        let faults = escalations.counts.values_mut().chain(repeat_faults.counts.values_mut());
        for moment in faults.flatten().chain(&mut budget.spent).chain(&mut budget.not_before) {
            *moment = *moment - age;
        }
        if let Some(holds) = &mut budget.holds {
            holds.ended = holds.ended - age;
        }
    }

    /// Adds the parts of `other` that belong to the chip itself: its separations, counts, tests and
    /// reset budget. Cordons stay with the slot, and the driver reports active faults again.
    pub fn inherit(&mut self, other: Self) {
        let Self { escalations, repeat_faults, budget, overrides, tests, .. } = other;
        self.tests.inherit(tests);
        add_counts(&mut self.escalations.counts, escalations.counts);
        self.escalations.frequent.extend(escalations.frequent);
        add_counts(&mut self.repeat_faults.counts, repeat_faults.counts);
        self.repeat_faults.pending.extend(repeat_faults.pending);
        self.repeat_faults.separated.extend(repeat_faults.separated);
        self.overrides.adopted.extend(overrides.adopted);
        self.overrides.releases.extend(overrides.releases);
        for (own, inherited) in self.overrides.awaiting.iter_mut().zip(overrides.awaiting) {
            *own = inherited.or(*own);
        }
        if budget != Budget::default() {
            self.budget = budget;
        }
    }

    /// Whether a rule or an operator has taken the chip out of service for its faults.
    pub fn is_separated(&self) -> bool {
        !self.escalations.frequent.is_empty()
            || !self.repeat_faults.separated.is_empty()
            || !self.overrides.adopted.is_empty()
    }

    /// Whether anything in it changes with time. The last poll and the last test do not.
    pub(crate) fn has_clocks(&self) -> bool {
        let tests = TestRecord { not_before: None, ..self.tests.clone() };
        let timeless = Self { faults: self.faults.clone(), tests, ..Self::default() };
        !self.faults.known.is_empty() || *self != timeless
    }
}

type Counts = BTreeMap<FaultCode, Vec<Moment>>;

fn add_counts(counts: &mut Counts, more: Counts) {
    for (code, times) in more {
        let all = counts.entry(code).or_default();
        all.extend(times);
        all.sort();
    }
}
