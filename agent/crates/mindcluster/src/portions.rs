//! Admission where kubelet's ids stand for cores or percents of a chip.
//!
//! Volcano's choice is read from annotations. Anybody who can create a pod can write them, so they
//! are checked.

use std::collections::BTreeSet;

use npu_agent_model::{
    CORE_RESOURCE, ChipView, Extent, KubeletId, Lease, LeaseError, LeaseItem, Mode, Owner, Pod,
    Pods, Snapshot,
};
use npu_hal::{Device, DeviceId};

use crate::admission::{Admission, refusal};
use crate::id_list::split;
use crate::pod_annotations::REAL;
use crate::pod_error::PodError;
use crate::soft_share::Quota;

/// Volcano schedules a pod again if its failure message has one of these two keywords.
const NO_CHIP: &str = "NoNPUResource";
const NOT_CREATED: &str = "NPUSegmentFailed";
/// The key in a lease's notes under which its soft-share policy is stored.
const POLICY_NOTE: &str = "policy";

/// Why a pod gets no lease.
pub enum Refusal {
    /// The pod's request or annotations are wrong.
    Pod(PodError),
    /// The node cannot give the pod what it asks for.
    Lease(LeaseError),
}

impl From<PodError> for Refusal {
    fn from(error: PodError) -> Self {
        Self::Pod(error)
    }
}

impl From<LeaseError> for Refusal {
    fn from(error: LeaseError) -> Self {
        Self::Lease(error)
    }
}

impl Refusal {
    /// The message for kubelet, which starts with the words that Volcano or ClusterD looks for.
    pub fn words(&self, mode: Mode, pod: &Pod) -> String {
        let (keyword, why) = match self {
            Self::Pod(error) => (None, error.to_string()),
            Self::Lease(error @ LeaseError::Failed(_)) => (Some(NOT_CREATED), error.to_string()),
            Self::Lease(error) => (Some(NO_CHIP), error.to_string()),
        };
        let why = format!("pod {}: {why}", pod.name);
        match keyword {
            Some(keyword) if mode == Mode::Cores => format!("{keyword}: {why}"),
            _ => refusal(&why),
        }
    }
}

/// The environment variables that tell frameworks how many devices a pod has. They are set for a
/// pod that asks for cores, under the vendor's container runtime.
pub fn rank_variables(devices: usize) -> impl Iterator<Item = (String, String)> {
    const COUNTS: [&str; 6] = [
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        "MS_WORKER_NUM",
        "MS_LOCAL_WORKER",
        "CM_WORKER_SIZE",
        "CM_LOCAL_WORKER",
    ];
    let ranks: Vec<_> = (0..devices).map(|rank| rank.to_string()).collect();
    let counts = COUNTS.map(|name| (name.to_owned(), devices.to_string()));
    counts.into_iter().chain([("LOCAL_RANK".to_owned(), ranks.join(","))])
}

/// A running pod that the vendor's plugin put on this chip. It has no lease, so only its annotation
/// shows that it is there.
pub fn unleased_user<'a>(snapshot: &Snapshot, pods: &'a Pods, chip: &ChipView) -> Option<&'a Pod> {
    let resource = if snapshot.mode == Mode::Cores { CORE_RESOURCE } else { &chip.device.resource };
    let names_chip = |list: &String| split(list).any(|id| id == chip.device.id.0);
    pods.values().map(|pod| &**pod).find(|pod| {
        pod.started
            && !pod.finished
            && !snapshot.leases.contains_key(&pod.uid)
            && pod.requests_for(resource).next().is_some()
            && pod.annotations.get(REAL).is_some_and(names_chip)
    })
}

/// The number of cores in a template such as `vir04_3c_ndvpp`.
fn template_cores(template: &str) -> Option<usize> {
    template.strip_prefix("vir")?.split('_').next()?.parse().ok()
}

impl Admission<'_> {
    /// The lease that gives `size` ids to the pod and, under soft sharing, the pod's quota.
    pub fn lease_for(
        &self,
        pod: &Pod,
        ids: &BTreeSet<KubeletId>,
        size: usize,
    ) -> Result<(Lease, Option<Quota>), Refusal> {
        if pod.requests_for(self.resource).filter(|request| request.listed).count() > 1 {
            return Err(PodError::SeveralContainers { resource: self.resource.to_owned() }.into());
        }
        let (items, quota) = if self.snapshot.mode == Mode::Cores {
            (self.core_items(pod, size)?, None)
        } else {
            let (item, quota) = self.share_item(pod, size)?;
            (vec![item], Some(quota))
        };
        for chip in items.iter().filter_map(|item| self.snapshot.chip(&item.chip)) {
            if let Some(other) = unleased_user(self.snapshot, self.pods, chip) {
                let why = format!("{} is held by pod {}", chip.device.id, other.name);
                return Err(LeaseError::Unavailable(why).into());
            }
        }
        let owner = Owner::Pod { uid: pod.uid.clone(), name: pod.name.clone(), ids: ids.clone() };
        let mut lease = Lease::new(pod.uid.clone(), owner, items);
        if let Some(quota) = quota {
            lease.notes.insert(POLICY_NOTE.to_owned(), quota.policy.to_owned());
        }
        Ok((lease, quota))
    }

    /// Reads Volcano's annotation, which is like `0-vir02` for a vNPU and `0,1` for whole chips.
    fn core_items(&self, pod: &Pod, size: usize) -> Result<Vec<LeaseItem>, Refusal> {
        let text = pod.annotations.get(CORE_RESOURCE).ok_or(PodError::NoCoreAnnotation)?;
        let malformed = || PodError::MalformedCoreAnnotation(text.clone());
        let find_chip = |number: &str| -> Result<&Device, Refusal> {
            let physical: u32 = number.trim().parse().map_err(|_| malformed())?;
            match self.snapshot.chips.iter().find(|chip| chip.device.physical.0 == physical) {
                Some(chip) => Ok(&chip.device),
                None => Err(LeaseError::UnknownChip(DeviceId(physical.to_string())).into()),
            }
        };
        let mut items = Vec::<LeaseItem>::new();
        let mut cores = 0;
        if let Some((number, template)) = text.split_once('-') {
            let chip = find_chip(number)?;
            let template = template.trim().to_ascii_lowercase();
            cores = template_cores(&template).ok_or_else(malformed)?;
            items.push(LeaseItem::new(chip.id.clone(), Extent::Partition { template }));
        } else {
            for number in split(text) {
                let chip = find_chip(number)?;
                if items.iter().any(|item| item.chip == chip.id) {
                    return Err(PodError::RepeatedChip(chip.id.clone()).into());
                }
                cores += chip.identity.splittable_cores.unwrap_or(0) as usize;
                items.push(LeaseItem::new(chip.id.clone(), Extent::Whole));
            }
        }
        if cores != size {
            return Err(PodError::CoreMismatch { annotated: cores, requested: size }.into());
        }
        Ok(items)
    }

    fn share_item(&self, pod: &Pod, size: usize) -> Result<(LeaseItem, Quota), Refusal> {
        let quota = Quota::of(pod)?;
        if quota.percent as usize != size {
            return Err(PodError::QuotaMismatch { quota: quota.percent, requested: size }.into());
        }
        let [chip] = self.annotated_chips(pod)?.unwrap_or_default()[..] else {
            return Err(PodError::NotOneChip { resource: self.resource.to_owned() }.into());
        };
        // All pods that share a chip must have the same scheduling policy.
        for lease in &chip.leases {
            if let Some(policy) = lease.notes.get(POLICY_NOTE)
                && policy != quota.policy
            {
                let owner = &lease.owner;
                let why = format!("{owner} shares {} under the policy {policy}", chip.device.id);
                return Err(LeaseError::Unavailable(why).into());
            }
        }
        let extent = Extent::Share { percent: quota.percent, memory_mib: quota.memory_mib };
        Ok((LeaseItem::new(chip.device.id.clone(), extent), quota))
    }
}
