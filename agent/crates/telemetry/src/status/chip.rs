//! One chip's part of a status.

use npu_agent_model::{ChipView, ContainerRef, Fresh, Impact, Moment, Situation};
use npu_hal::{BackendKind, Quantity};
use serde::{Deserialize, Serialize};

use super::fault_count::FaultCount;
use super::last_test::LastTest;
use super::pcie::Pcie;
use super::reason::Reason;
use super::sharing::{Lease, Vnpu};

/// One chip, or one [PCI device](pci.md).
#[derive(Serialize, Deserialize)]
pub struct Chip {
    /// The chip's name, such as `Ascend910-3`.
    pub id: String,
    /// The resource that pods ask for, such as `huawei.com/Ascend910`.
    pub resource: String,
    /// Where the chip comes from: `ascend` or `pci`.
    #[serde(default)]
    pub backend: String,
    /// The chip's address on the PCI bus.
    pub pci_address: Option<String>,
    /// The number in the chip's name.
    pub physical_id: u32,
    /// The driver's own number for the chip, which can change.
    pub logical_id: Option<u32>,
    /// The driver's number for the card that the chip is on.
    pub card_id: Option<u32>,
    /// The chip's model, such as `910B3`.
    pub model: String,
    /// The kind of server or card. Null if the agent does not recognise it.
    pub board: Option<String>,
    /// The NUMA node that the chip is attached to.
    pub numa_node: Option<u32>,
    /// The number of the chip's interconnect group: the chips that are joined by fast links or are
    /// on one card.
    pub wiring_group: Option<u32>,
    /// Whether new pods can get the chip.
    pub offered: bool,
    /// Whether the chip is faulty, so that running pods should leave it. If this and `offered` are
    /// both false, the chip is withheld.
    pub must_leave: bool,
    /// False while the chip has a network fault at a level above `NotHandleFault`.
    pub network_healthy: bool,
    /// Every container that has the chip or a part of it.
    pub pods: Vec<ContainerRef>,
    /// The virtual NPUs that the chip is split into.
    #[serde(default)]
    pub vnpus: Vec<Vnpu>,
    /// What the agent has recorded as given to pods or claims, with soft sharing, dynamic vNPUs or
    /// DRA.
    #[serde(default)]
    pub leases: Vec<Lease>,
    /// The causes of the chip's state, worst first. Empty for a healthy chip.
    pub reasons: Vec<Reason>,
    /// The faults that count towards a separation, the nearest to it first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fault_counts: Vec<FaultCount>,
    /// The chip's last [acceptance test](acceptance.md).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_test: Option<LastTest>,
    /// The chip's current readings.
    pub readings: Readings,
}

/// A chip's readings. One that failed, is unsupported or is overdue is null.
#[derive(Serialize, Deserialize)]
pub struct Readings {
    /// The load of the AI cores, from 0 to 100.
    pub utilization_percent: Option<f64>,
    /// The main memory (HBM or DDR) that is in use, in MiB.
    pub memory_used_mib: Option<f64>,
    /// The size of the main memory, in MiB.
    pub memory_total_mib: Option<f64>,
    /// The temperature.
    pub celsius: Option<f64>,
    /// The power that is drawn.
    pub watts: Option<f64>,
    /// The processes that use the chip.
    pub pids: Option<Vec<u32>>,
    /// The link to the host. Only a [PCI device](pci.md) has this key.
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
