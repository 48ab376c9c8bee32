//! The ways in which a chip can serve more than one container.

use serde::{Deserialize, Serialize};

use crate::{Access, DeviceId};

/// A size of partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Template {
    /// The driver's name, such as `vir02`. Compare templates by this alone: the driver picks the
    /// exact memory when it makes a partition.
    pub name: String,
    pub cores: u32,
    pub memory_mib: u64,
}

/// A part of a chip that the driver has split off for one container: a vNPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Partition {
    /// Such as `Ascend310P-2c-100-0`.
    pub id: DeviceId,
    /// Such as `huawei.com/Ascend310P-2c`.
    pub resource: String,
    /// Unique on the host.
    pub number: u32,
    /// The group of cores that the driver put it in.
    pub group: u32,
    pub template: Template,
    /// What a container needs to use the partition. It replaces the `Access` of the whole chip.
    pub access: Access,
}

/// The load and memory use of one partition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PartitionUse {
    pub number: u32,
    pub core_percent: Option<f64>,
    pub total_kib: Option<f64>,
    pub used_kib: Option<f64>,
}

/// The ways in which a chip can be allocated, other than whole to one container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Modes {
    /// Several containers can use the chip at once, without limits.
    pub shares: bool,
    /// Several containers can use the chip at once, each within a quota.
    pub soft_shares: bool,
    /// Partitions can be created while other work runs on the chip.
    pub dynamic_partitions: bool,
    /// Mixed insert is on, and the chip's id and resource are named after its card's product.
    pub named_by_product: bool,
    /// The chip is one die of a card, and the driver has a single-die mode, which allocates dies
    /// separately.
    pub single_die: bool,
    /// Single-die mode is off, so a container that has this chip needs its whole wiring group.
    pub tied_to_group: bool,
}
