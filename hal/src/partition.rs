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
    /// In place of its chip's.
    pub access: Access,
}

/// What one partition is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PartitionUse {
    pub number: u32,
    pub core_percent: Option<f64>,
    pub total_kib: Option<f64>,
    pub used_kib: Option<f64>,
}

/// How a chip can be given out, besides whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Modes {
    /// To several containers at once, with no limit on any.
    pub shares: bool,
    /// To several containers at once, each of which keeps to a quota.
    pub soft_shares: bool,
    /// As partitions that are made while other work runs.
    pub dynamic_partitions: bool,
    /// Mixed insert was asked for, and its id and resource name its card's product.
    pub named_by_product: bool,
    /// It is one die of a card, and the driver has a mode that gives dies out singly.
    pub single_die: bool,
    /// That mode is off, so a container that has this chip needs all of its wiring group.
    pub tied_to_group: bool,
}
