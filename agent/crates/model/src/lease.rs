//! A lease is the stored record that a pod or a claim has chips, or parts of them. Kubelet's own
//! ids cannot record that where they stand for cores or percents, and under DRA there are none.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use npu_hal::{Device, DeviceId, Partition};
use thiserror::Error;

use crate::excerpt::excerpt;
use crate::ids::KubeletId;
use crate::pod::PodName;

/// By key.
pub type Leases = BTreeMap<String, Arc<Lease>>;

#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    /// Asking again under the same key gives the same answer, and adds the pod's new ids.
    pub key: String,
    pub owner: Owner,
    pub items: Vec<LeaseItem>,
    /// Stored for the caller that took the lease. The core does not read it.
    pub notes: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Owner {
    /// A pod's lease ends when the API server says that the pod has finished, when the pod is
    /// deleted and kubelet no longer lists it, or when kubelet gives one of `ids` to another pod.
    Pod { uid: String, name: PodName, ids: BTreeSet<KubeletId> },
    /// A claim's lease lasts until it is ended by its key.
    Claim { uid: String, namespace: String, name: String },
}

#[derive(Clone, Debug, PartialEq)]
pub struct LeaseItem {
    pub chip: DeviceId,
    pub extent: Extent,
    /// Chosen by the core: a vNPU's number, or a share's index among the shares of its chip.
    pub number: Option<u32>,
}

/// How much of a chip.
#[derive(Clone, Debug, PartialEq)]
pub enum Extent {
    Whole,
    Share { percent: u32, memory_mib: u64 },
    Partition { template: String },
}

/// One item of a lease, ready to be given to a container.
#[derive(Clone, Debug, PartialEq)]
pub struct LeasedDevice {
    pub device: Arc<Device>,
    pub partition: Option<Arc<Partition>>,
    /// As in [`LeaseItem`].
    pub number: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Error)]
pub enum LeaseError {
    #[error("this node has no chip {:?}", excerpt(&.0.0))]
    UnknownChip(DeviceId),
    /// A chip is unfit, or another owner has it or the room on it.
    #[error("{0}")]
    Unavailable(String),
    /// A vNPU could not be created, or the lease could not be stored.
    #[error("{0}")]
    Failed(String),
}

/// Why a lease cannot be used now, and whether asking again can help.
#[derive(Clone, Debug, PartialEq)]
pub enum LeaseRefusal {
    /// Work is under way after which the lease should be ready.
    Pending(LeaseError),
    /// Another owner has the room. It may have ended without the agent having heard yet.
    Occupied(LeaseError),
    Final(LeaseError),
}

/// What the API server says about a pod that has a lease.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodEnd {
    Finished,
    /// Its containers may still be stopping.
    Deleted,
}

impl Lease {
    pub fn new(key: String, owner: Owner, items: Vec<LeaseItem>) -> Self {
        Self { key, owner, items, notes: BTreeMap::new() }
    }

    pub fn items_on<'a>(&'a self, chip: &'a DeviceId) -> impl Iterator<Item = &'a LeaseItem> {
        self.items.iter().filter(move |item| item.chip == *chip)
    }
}

impl Owner {
    pub fn uid(&self) -> &str {
        let (Self::Pod { uid, .. } | Self::Claim { uid, .. }) = self;
        uid
    }
}

impl LeaseItem {
    pub fn new(chip: DeviceId, extent: Extent) -> Self {
        Self { chip, extent, number: None }
    }

    /// The number and template of its vNPU, if it is one.
    pub fn partition(&self) -> Option<(u32, &str)> {
        match &self.extent {
            Extent::Partition { template } => Some((self.number?, template)),
            _ => None,
        }
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod { name, .. } => write!(f, "pod {name}"),
            Self::Claim { namespace, name, .. } => write!(f, "claim {namespace}/{name}"),
        }
    }
}

impl fmt::Display for LeaseItem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.extent {
            Extent::Whole => self.chip.fmt(f),
            Extent::Share { percent, .. } => write!(f, "{percent}% of {}", self.chip),
            Extent::Partition { template } => write!(f, "a {template} of {}", self.chip),
        }
    }
}
