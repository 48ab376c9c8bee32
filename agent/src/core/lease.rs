//! What a lease is: the stored word that a pod or a claim has chips, or parts of them. Kubelet's
//! own ids cannot say that where they stand for cores or percents, or where there are none.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use npu_hal::{Device, DeviceId, Partition};
use serde::{Deserialize, Serialize};

use super::PodName;
use crate::excerpt::excerpt;

/// By key.
pub type Leases = BTreeMap<String, Arc<Lease>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// Asking again under the same key gives the same answer, and adds the pod's new ids.
    pub key: String,
    pub owner: Owner,
    pub parts: Vec<Part>,
    /// Stored for whoever took the lease. The core does not read it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub notes: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Owner {
    /// Its lease ends by itself: when the API server says that the pod has finished, or that it is
    /// gone and kubelet agrees, or when kubelet gives one of `ids` to another pod.
    Pod { uid: String, name: PodName, ids: BTreeSet<DeviceId> },
    /// Its lease lasts until it is ended by key.
    Claim { uid: String, namespace: String, name: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub chip: DeviceId,
    pub portion: Portion,
    /// The core's choice: a partition's number, or a share's, from 0, among those of its chip.
    pub number: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Portion {
    Whole,
    Share { percent: u32, memory_mib: u64 },
    Partition { template: String },
}

/// One part of a lease, ready for a container.
#[derive(Clone, Debug, PartialEq)]
pub struct Given {
    pub device: Arc<Device>,
    pub partition: Option<Arc<Partition>>,
    /// As in [`Part`].
    pub number: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum LeaseError {
    UnknownChip(DeviceId),
    /// A chip is unfit, or somebody else has it or the room on it.
    Unavailable(String),
    /// A partition could not be made, or the lease could not be stored.
    Failed(String),
}

/// The API server's own answer about a pod that has a lease.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodEnd {
    Finished,
    /// Its containers may still be stopping.
    Deleted,
}

impl Lease {
    pub fn new(key: String, owner: Owner, parts: Vec<Part>) -> Self {
        Self { key, owner, parts, notes: BTreeMap::new() }
    }

    pub fn parts_on<'a>(&'a self, chip: &'a DeviceId) -> impl Iterator<Item = &'a Part> {
        self.parts.iter().filter(move |part| part.chip == *chip)
    }
}

impl Owner {
    pub fn uid(&self) -> &str {
        let (Self::Pod { uid, .. } | Self::Claim { uid, .. }) = self;
        uid
    }
}

impl Part {
    pub fn new(chip: DeviceId, portion: Portion) -> Self {
        Self { chip, portion, number: None }
    }

    /// The number and template of its partition, if it is one.
    pub fn partition(&self) -> Option<(u32, &str)> {
        match &self.portion {
            Portion::Partition { template } => Some((self.number?, template)),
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

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.portion {
            Portion::Whole => self.chip.fmt(f),
            Portion::Share { percent, .. } => write!(f, "{percent}% of {}", self.chip),
            Portion::Partition { template } => write!(f, "a {template} of {}", self.chip),
        }
    }
}

impl fmt::Display for LeaseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownChip(id) => write!(f, "this node has no chip {:?}", excerpt(&id.0)),
            Self::Unavailable(why) | Self::Failed(why) => f.write_str(why),
        }
    }
}

impl std::error::Error for LeaseError {}
