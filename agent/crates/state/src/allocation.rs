//! What the allocation crate stores. The types of the same names there and in the model say what
//! each field means.

use std::collections::{BTreeMap, BTreeSet};

use npu_agent_model as model;
use npu_agent_model::{KubeletId, Moment};
use npu_hal::DeviceId;
use serde::{Deserialize, Serialize};

use crate::values::{ContainerRef, PodName, Timestamp};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ChipUsage {
    pub allocated: Option<Moment>,
    /// By PID.
    pub orphans: BTreeMap<u32, Process>,
    pub succession: Vec<ContainerRef>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub first_seen: Moment,
    pub owner: Option<ContainerRef>,
    pub orphaned: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IdMapping {
    pub chip: DeviceId,
    pub pod: PodName,
    pub uid: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AllocationState {
    pub leases: BTreeMap<String, Lease>,
    #[serde(rename = "made")]
    pub vnpus: Vec<ManagedVnpu>,
}

impl AllocationState {
    pub fn is_empty(&self) -> bool {
        self.leases.is_empty() && self.vnpus.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ManagedVnpu {
    pub chip: DeviceId,
    pub number: u32,
    pub template: String,
    #[serde(rename = "making")]
    pub creating: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    key: String,
    owner: Owner,
    #[serde(rename = "parts")]
    items: Vec<LeaseItem>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    notes: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Owner {
    Pod { uid: String, name: PodName, ids: BTreeSet<String> },
    Claim { uid: String, namespace: String, name: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct LeaseItem {
    chip: DeviceId,
    #[serde(rename = "portion")]
    extent: Extent,
    number: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Extent {
    Whole,
    Share { percent: u32, memory_mib: u64 },
    Partition { template: String },
}

impl From<model::Lease> for Lease {
    fn from(model::Lease { key, owner, items, notes }: model::Lease) -> Self {
        let owner = match owner {
            model::Owner::Pod { uid, name, ids } => {
                Owner::Pod { uid, name: name.into(), ids: ids.into_iter().map(|id| id.0).collect() }
            }
            model::Owner::Claim { uid, namespace, name } => Owner::Claim { uid, namespace, name },
        };
        Self { key, owner, items: items.into_iter().map(Into::into).collect(), notes }
    }
}

impl From<Lease> for model::Lease {
    fn from(Lease { key, owner, items, notes }: Lease) -> Self {
        let owner = match owner {
            Owner::Pod { uid, name, ids } => {
                let ids = ids.into_iter().map(KubeletId).collect();
                model::Owner::Pod { uid, name: name.into(), ids }
            }
            Owner::Claim { uid, namespace, name } => model::Owner::Claim { uid, namespace, name },
        };
        Self { key, owner, items: items.into_iter().map(Into::into).collect(), notes }
    }
}

impl From<model::LeaseItem> for LeaseItem {
    fn from(model::LeaseItem { chip, extent, number }: model::LeaseItem) -> Self {
        let extent = match extent {
            model::Extent::Whole => Extent::Whole,
            model::Extent::Share { percent, memory_mib } => Extent::Share { percent, memory_mib },
            model::Extent::Partition { template } => Extent::Partition { template },
        };
        Self { chip, extent, number }
    }
}

impl From<LeaseItem> for model::LeaseItem {
    fn from(LeaseItem { chip, extent, number }: LeaseItem) -> Self {
        let extent = match extent {
            Extent::Whole => model::Extent::Whole,
            Extent::Share { percent, memory_mib } => model::Extent::Share { percent, memory_mib },
            Extent::Partition { template } => model::Extent::Partition { template },
        };
        Self { chip, extent, number }
    }
}
