//! The parts of a status that say how a chip is divided, and among whom.

use serde::{Deserialize, Serialize};

use npu_agent_model::{self, ChipView, ContainerRef, Mode, Owner, PartitionView, Extent};
use npu_agent_model::Fresh;

/// It has the verdicts of its chip.
#[derive(Serialize, Deserialize)]
pub struct Vnpu {
    pub id: String,
    pub resource: String,
    pub number: u32,
    pub template: String,
    pub cores: u32,
    pub memory_mib: u64,
    /// Made by the agent, for a pod or a claim.
    pub dynamic: bool,
    pub pods: Vec<ContainerRef>,
    pub utilization_percent: Option<f64>,
    pub memory_used_mib: Option<f64>,
}

/// What one pod or claim has of one chip. With neither a vNPU nor a percentage, it is all of it.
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

pub fn mode_name(mode: Mode) -> &'static str {
    match mode {
        Mode::Chips => "chips",
        Mode::Shares(_) => "shares",
        Mode::SoftShares => "soft-shares",
        Mode::Cores => "npu-core",
        Mode::Claims { .. } => "dra",
        Mode::Observed => "none",
    }
}

impl Vnpu {
    pub fn new(view: &PartitionView, fresh: &Fresh) -> Self {
        let partition = &view.partition;
        let used = fresh.partition(partition.number);
        Self {
            id: partition.id.to_string(),
            resource: partition.resource.clone(),
            number: partition.number,
            template: partition.template.name.clone(),
            cores: partition.template.cores,
            memory_mib: partition.template.memory_mib,
            dynamic: view.made,
            pods: view.holders.clone(),
            utilization_percent: used.and_then(|it| it.core_percent),
            memory_used_mib: used.and_then(|it| it.used_kib).map(|kib| kib / 1024.0),
        }
    }
}

impl Lease {
    pub fn all_on(chip: &ChipView) -> Vec<Self> {
        let leases = chip.leases.iter();
        let parts =
            leases.flat_map(|it| it.items_on(&chip.device.id).map(|part| (&it.owner, part)));
        parts.map(|(owner, part)| Self::new(owner, part)).collect()
    }

    fn new(owner: &Owner, part: &core::LeaseItem) -> Self {
        let (kind, namespace, name) = match owner {
            Owner::Pod { name, .. } => ("pod", &name.namespace, &name.name),
            Owner::Claim { namespace, name, .. } => ("claim", namespace, name),
        };
        let (vnpu_number, template) = part.partition().unzip();
        Self {
            kind: kind.to_owned(),
            namespace: namespace.clone(),
            name: name.clone(),
            uid: owner.uid().to_owned(),
            template: template.map(str::to_owned),
            vnpu_number,
            percent: match part.extent {
                Extent::Share { percent, .. } => Some(percent),
                _ => None,
            },
        }
    }

    /// Such as "claim team/infer has vNPU 100 (vir02)".
    pub fn describe(&self) -> String {
        let what = match (self.vnpu_number.zip(self.template.as_ref()), self.percent) {
            (Some((number, template)), _) => format!("vNPU {number} ({template})"),
            (_, Some(percent)) => format!("{percent}%"),
            _ => "the whole chip".to_owned(),
        };
        format!("{} {}/{} has {what}", self.kind, self.namespace, self.name)
    }
}
