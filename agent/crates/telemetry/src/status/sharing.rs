//! The parts of a status that say how a chip is divided, and among whom.

use npu_agent_model::{ChipView, ContainerRef, Extent, Fresh, LeaseItem, Owner, PartitionView};
use serde::{Deserialize, Serialize};

/// A [virtual NPU](sharing.md): a part of a chip with its own cores and memory. It has the state of
/// its chip.
#[derive(Serialize, Deserialize)]
pub struct Vnpu {
    /// The vNPU's name.
    pub id: String,
    /// The resource that pods ask for to get a vNPU of this size.
    pub resource: String,
    /// The driver's number for the vNPU.
    pub number: u32,
    /// The driver's name for its size, such as `vir02`.
    pub template: String,
    /// The number of its AI cores.
    pub cores: u32,
    /// The size of its memory, in MiB.
    pub memory_mib: u64,
    /// Whether the agent created it, for a pod or a claim.
    pub dynamic: bool,
    /// The containers that have it.
    pub pods: Vec<ContainerRef>,
    /// The load of its AI cores, from 0 to 100.
    pub utilization_percent: Option<f64>,
    /// The memory that is in use, in MiB.
    pub memory_used_mib: Option<f64>,
}

/// What one pod or claim has of one chip. Without a vNPU or a percentage, it has the whole chip.
/// This is not a Kubernetes `Lease`.
#[derive(Serialize, Deserialize)]
pub struct Lease {
    /// `pod`, or `claim` for a [DRA](dra.md) ResourceClaim.
    pub kind: String,
    /// The namespace of the pod or claim.
    pub namespace: String,
    /// The name of the pod or claim.
    pub name: String,
    /// The UID of the pod or claim.
    pub uid: String,
    /// The size of its vNPU, such as `vir02`, if it has one.
    pub template: Option<String>,
    /// The driver's number for its vNPU, if it has one.
    pub vnpu_number: Option<u32>,
    /// Its percentage of the chip, if it has a [soft share](sharing.md).
    pub percent: Option<u32>,
}

impl Vnpu {
    pub fn new(view: &PartitionView, fresh: &Fresh) -> Self {
        let partition = &view.partition;
        let usage = fresh.partition(partition.number);
        Self {
            id: partition.id.to_string(),
            resource: partition.resource.clone(),
            number: partition.number,
            template: partition.template.name.clone(),
            cores: partition.template.cores,
            memory_mib: partition.template.memory_mib,
            dynamic: view.made,
            pods: view.holders.clone(),
            utilization_percent: usage.and_then(|usage| usage.core_percent),
            memory_used_mib: usage.and_then(|usage| usage.used_kib).map(|kib| kib / 1024.0),
        }
    }
}

impl Lease {
    pub fn all_on(chip: &ChipView) -> Vec<Self> {
        let mut leases = Vec::new();
        for lease in &chip.leases {
            let items = lease.items_on(&chip.device.id);
            leases.extend(items.map(|item| Self::new(&lease.owner, item)));
        }
        leases
    }

    fn new(owner: &Owner, item: &LeaseItem) -> Self {
        let (kind, namespace, name) = match owner {
            Owner::Pod { name, .. } => ("pod", &name.namespace, &name.name),
            Owner::Claim { namespace, name, .. } => ("claim", namespace, name),
        };
        let (vnpu_number, template) = item.partition().unzip();
        Self {
            kind: kind.to_owned(),
            namespace: namespace.clone(),
            name: name.clone(),
            uid: owner.uid().to_owned(),
            template: template.map(str::to_owned),
            vnpu_number,
            percent: match item.extent {
                Extent::Share { percent, .. } => Some(percent),
                _ => None,
            },
        }
    }

    /// Such as "claim team/infer has vNPU 100 (vir02)".
    pub fn describe(&self) -> String {
        let what = match (self.vnpu_number, &self.template, self.percent) {
            (Some(number), Some(template), _) => format!("vNPU {number} ({template})"),
            (_, _, Some(percent)) => format!("{percent}%"),
            _ => "the whole chip".to_owned(),
        };
        format!("{} {}/{} has {what}", self.kind, self.namespace, self.name)
    }
}
