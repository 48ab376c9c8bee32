//! What the core stores about the node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::allocation::{AllocationState, IdMapping};
use crate::chip::{AbsentChip, PersistedChip};
use crate::containers::Containers;
use crate::health::NodeAlarms;
use crate::remediation::{Hold, Reset};
use crate::values::Pause;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PersistedState {
    pub alarms: NodeAlarms,
    pub chips: Vec<PersistedChip>,
    /// In the order in which they left.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub absent: Vec<AbsentChip>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause: Option<Pause>,
    /// The agent began without state, and has not taken over the ConfigMap's separations yet.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub first_start: bool,
    #[serde(rename = "repair")]
    pub reset: Option<Reset>,
    #[serde(skip_serializing_if = "Containers::is_empty")]
    pub containers: Containers,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold: Option<Hold>,
    /// By kubelet's id.
    #[serde(rename = "grants")]
    pub id_mappings: BTreeMap<String, IdMapping>,
    /// Shared, since it can be large and seldom changes.
    #[serde(rename = "books", skip_serializing_if = "AllocationState::is_empty")]
    pub allocation: Arc<AllocationState>,
}

impl PersistedState {
    /// Applies a reboot of the host. `unmeasured` is the time that has passed according to the
    /// wall clock alone.
    ///
    /// The wall clock may be wrong. So it ages counts, which can only spare a chip, and does not
    /// advance release times, which could return an unhealthy chip to service.
    pub fn rebooted(&mut self, unmeasured: Duration) {
        self.reset = None;
        self.containers.rebooted();
        self.hold = None;
        self.alarms.clear();
        // No create call is running any more, and the driver may restore a vNPU by itself.
        for vnpu in &mut Arc::make_mut(&mut self.allocation).vnpus {
            vnpu.creating = false;
        }
        for chip in &mut self.chips {
            chip.rebooted(unmeasured);
        }
        for chip in &mut self.absent {
            chip.record.age(unmeasured);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.chips.is_empty()
    }

    /// Whether anything in it changes with time.
    pub fn has_clocks(&self) -> bool {
        self.chips.iter().any(|chip| chip.record.has_clocks())
    }
}
