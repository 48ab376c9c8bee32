//! One chip's part of a status.

use npu_agent_model::{ChipView, ContainerRef, Fresh, Impact, Moment, Situation};
use npu_hal::{BackendKind, Quantity};
use serde::{Deserialize, Serialize};

use super::fault_count::FaultCount;
use super::last_test::LastTest;
use super::pcie::Pcie;
use super::reason::Reason;
use super::sharing::{Lease, Vnpu};

#[derive(Serialize, Deserialize)]
pub struct Chip {
    pub id: String,
    pub resource: String,
    #[serde(default)]
    pub backend: String,
    pub pci_address: Option<String>,
    pub physical_id: u32,
    pub logical_id: Option<u32>,
    pub card_id: Option<u32>,
    pub model: String,
    pub board: Option<String>,
    pub numa_node: Option<u32>,
    pub wiring_group: Option<u32>,
    pub offered: bool,
    pub must_leave: bool,
    pub network_healthy: bool,
    /// Every container that has the chip or a part of it.
    pub pods: Vec<ContainerRef>,
    #[serde(default)]
    pub vnpus: Vec<Vnpu>,
    #[serde(default)]
    pub leases: Vec<Lease>,
    pub reasons: Vec<Reason>,
    /// The faults that count towards a separation, the nearest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fault_counts: Vec<FaultCount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_test: Option<LastTest>,
    pub readings: Readings,
}

#[derive(Serialize, Deserialize)]
pub struct Readings {
    pub utilization_percent: Option<f64>,
    pub memory_used_mib: Option<f64>,
    pub memory_total_mib: Option<f64>,
    pub celsius: Option<f64>,
    pub watts: Option<f64>,
    pub pids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcie: Option<Pcie>,
}

/// A chip's state in one word, for the table and the web page.
#[derive(Clone, Copy)]
pub(crate) enum ChipState {
    Healthy,
    /// The chip is offered, and has reasons.
    Degraded,
    Cordoned,
    Paused,
    Resetting,
    Testing,
    Withheld,
    Faulty,
    Separated,
}

impl Chip {
    pub(super) fn new(chip: &ChipView, fresh: &Fresh, situation: Situation, now: Moment) -> Self {
        let device = &chip.device;
        let (memory_used_mib, memory_total_mib) = fresh.main_memory(device);
        let pids = fresh
            .processes()
            .map(|processes| processes.iter().map(|process| process.pid).collect());
        Self {
            id: device.id.to_string(),
            resource: device.resource.clone(),
            backend: device.backend.name().to_owned(),
            pci_address: device.identity.pci_address.clone(),
            physical_id: device.physical.0,
            logical_id: device.logical.map(|id| id.0),
            card_id: device.card.map(|address| address.card.0),
            model: device.identity.name.clone(),
            board: device.identity.board.clone(),
            numa_node: device.numa_node,
            wiring_group: device.wiring.map(|wiring| wiring.group),
            offered: chip.offered(),
            must_leave: chip.must_leave(),
            network_healthy: chip.network_healthy(),
            pods: chip.holders.to_vec(),
            vnpus: chip.partitions.iter().map(|vnpu| Vnpu::new(vnpu, fresh)).collect(),
            leases: Lease::all_on(chip),
            reasons: chip
                .reasons
                .iter()
                .map(|reason| Reason::new(reason, situation, now))
                .collect(),
            fault_counts: chip.counts.iter().map(FaultCount::new).collect(),
            last_test: LastTest::of(chip),
            readings: Readings {
                utilization_percent: fresh.get(Quantity::CorePercent),
                memory_used_mib,
                memory_total_mib,
                celsius: fresh.get(Quantity::Celsius),
                watts: fresh.get(Quantity::Watts),
                // An Ascend chip is often faster than its slot, which here would look like a fault.
                pcie: Pcie::of(fresh).filter(|_| device.backend == BackendKind::Pci),
                pids,
            },
        }
    }

    /// This reads the document and not a `ChipView`, since the command line has only the document.
    pub(crate) fn state(&self) -> ChipState {
        if self.must_leave {
            let separated = self.reasons.iter().any(|reason| reason.kind == "separation");
            return if separated { ChipState::Separated } else { ChipState::Faulty };
        }
        if self.offered {
            return if self.reasons.is_empty() { ChipState::Healthy } else { ChipState::Degraded };
        }
        if self.is_withheld_only_by("cordon") {
            ChipState::Cordoned
        } else if self.is_withheld_only_by("paused") {
            ChipState::Paused
        } else if self.is_withheld_only_by("resetting") {
            ChipState::Resetting
        } else if self.is_withheld_only_by("testing") {
            ChipState::Testing
        } else {
            ChipState::Withheld
        }
    }

    fn is_withheld_only_by(&self, kind: &str) -> bool {
        self.reasons.iter().all(|reason| reason.impact == Impact::Report || reason.kind == kind)
    }
}
