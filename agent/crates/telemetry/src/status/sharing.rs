//! The parts of a status that say how a chip is divided, and among whom.

use npu_agent_model::{ChipView, ContainerRef, Extent, Fresh, LeaseItem, Owner, PartitionView};
use serde::{Deserialize, Serialize};

/// A vNPU has the health of its chip.
#[derive(Serialize, Deserialize)]
pub struct Vnpu {
    pub id: String,
    pub resource: String,
    pub number: u32,
    pub template: String,
    pub cores: u32,
    pub memory_mib: u64,
    /// Created by the agent, for a pod or a claim.
    pub dynamic: bool,
    pub pods: Vec<ContainerRef>,
    pub utilization_percent: Option<f64>,
    pub memory_used_mib: Option<f64>,
}

/// What one pod or claim has of one chip. Without a vNPU or a percentage, it has the whole chip.
#[derive(Serialize, Deserialize)]
pub struct Lease {
    /// `pod` or `claim`.
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub template: Option<String>,
    pub vnpu_number: Option<u32>,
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
