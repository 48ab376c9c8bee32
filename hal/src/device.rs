use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Access, CardPosition, DeviceId, LogicalId, Memory, Modes, PhysicalId, Template};

/// The backend that a device is from.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum BackendKind {
    /// The default for a stored device that names no backend.
    #[default]
    Ascend,
    Pci,
}

impl BackendKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ascend => "ascend",
            Self::Pci => "pci",
        }
    }
}

/// All that the agent needs to offer one chip, with no knowledge of its family.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Device {
    pub id: DeviceId,
    /// The extended resource, such as `huawei.com/Ascend910`.
    pub resource: String,
    pub backend: BackendKind,
    /// Labels for the node that has this device.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub node_labels: BTreeMap<String, String>,
    pub physical: PhysicalId,
    pub logical: Option<LogicalId>,
    pub card: Option<CardPosition>,
    pub identity: Identity,
    pub numa_node: Option<u32>,
    /// The memory that models live in.
    pub main_memory: Option<Memory>,
    /// Whether the chip's power reading covers its whole card.
    #[serde(default)]
    pub card_power: bool,
    /// Absent where chips have no links of their own, or the backend does not know them.
    pub wiring: Option<Wiring>,
    /// Absent if the backend does not know which chips a reset would affect.
    pub reset: Option<ResetPlan>,
    /// How many chips a complete reset group has. Absent where it may be any number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reset_group_size: Option<usize>,
    pub port: Port,
    pub super_pod: Option<SuperPod>,
    pub fabric: crate::Fabric,
    pub access: Access,
    /// The partition sizes that the chip supports. The cores of its partitions add up to at most
    /// `splittable_cores`, and the driver may run out of another resource sooner.
    pub templates: Vec<Template>,
    /// The numbers that its partitions may have. Empty where it cannot be split.
    pub partition_numbers: Range<u32>,
    pub modes: Modes,
}

/// A chip's identity as the driver reports it, with control characters removed from the text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Identity {
    /// Such as `910B3`.
    pub name: String,
    /// Such as `910B3-Ascend-V1`.
    pub model: String,
    /// The backend's name for this kind of board; absent if it does not recognise it.
    pub board: Option<String>,
    /// The backend's name for the chip's generation, such as `Ascend910B`.
    pub family: String,
    pub board_id: Option<u32>,
    pub mainboard_id: Option<u32>,
    pub cores: Option<u32>,
    /// The cores that virtual devices can be made of; 0 where the chip cannot be split.
    pub splittable_cores: Option<u32>,
    pub hbm_mib: Option<u64>,
    /// Set only on chips whose main memory is DDR.
    pub ddr_mib: Option<u64>,
    pub uuid: Option<String>,
    pub serial_number: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub firmware_version: Option<String>,
    pub product: Option<String>,
    /// In lower case, as sysfs has it. Chips on one card may share it.
    pub pci_address: Option<String>,
}

/// Which chips have fast links to this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wiring {
    /// Shared by the chips of one ring, mesh or card.
    pub group: u32,
    /// Shared by all chips that can reach each other without the host: one group or more.
    #[serde(default)]
    pub domain: u32,
    /// The chip's place in its group.
    pub position: u32,
    pub packing: Packing,
}

/// How to choose among groups that all have room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Packing {
    /// The group with the fewest free chips.
    Tightest,
    /// For one or two chips, a group that is left with an even number.
    KeepPairs,
    /// As `KeepPairs` for one chip, else as `Tightest`.
    SinglesKeepPairs,
    /// As `Tightest`; a job that spans two groups takes the same positions in both.
    Mirrored,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResetPlan {
    /// Shared by the chips that are reset together.
    pub group: u32,
    /// In the order to try them.
    pub channels: Vec<ResetChannel>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ResetChannel {
    /// Through the chip's own driver.
    InBand,
    /// Through the server's management controller.
    OutOfBand,
}

/// A chip's own network port, where it has one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Port {
    pub address: Option<IpAddr>,
    /// The address that the host's configuration gives it.
    pub configured: Option<IpAddr>,
}

/// A chip's place in a cluster of servers that share one fabric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SuperPod {
    pub id: u32,
    /// In chips, as the driver gives it.
    pub size: u32,
    pub server_index: u32,
    pub rack: u32,
    pub kind: u32,
    /// The chip's id within the super pod.
    pub chip: u32,
}
