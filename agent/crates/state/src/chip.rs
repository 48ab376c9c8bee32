//! What is stored about one chip.

use std::sync::Arc;
use std::time::Duration;

use npu_hal::{Device, Partition};
use serde::{Deserialize, Serialize};

use crate::allocation::ChipUsage;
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
}

impl PersistedChip {
    pub fn new(device: Arc<Device>) -> Self {
        Self {
            device,
            liveness: LivenessState::default(),
            usage: ChipUsage::default(),
            hung_since: None,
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
        let Record { ports, escalations, repeat_faults, budget, .. } = &mut self.record;
        *ports = PortFaults::default();
        let faults = escalations.counts.values_mut().chain(repeat_faults.counts.values_mut());
        for moment in faults.flatten().chain(&mut budget.spent).chain(&mut budget.not_before) {
            *moment = *moment - age;
        }
    }
}

impl Record {
    /// Whether anything in it changes with time. The last poll alone does not.
    pub(crate) fn has_clocks(&self) -> bool {
        let only_faults = Self { faults: self.faults.clone(), ..Self::default() };
        !self.faults.known.is_empty() || *self != only_faults
    }
}
