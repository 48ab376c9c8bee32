//! What Volcano has chosen for a pod whose ids stand for cores or percents, read from annotations
//! that anybody who can make a pod may have written.

use std::collections::BTreeSet;

use npu_hal::DeviceId;

use super::admission::{Admission, refusal};
use super::pod_annotations::REAL;
use super::soft_share::Quota;
use super::split;
use npu_agent_model::{
    CORE_RESOURCE, ChipView, Lease, LeaseError, Mode, Owner, LeaseItem, Extent, Snapshot,
};
use npu_agent_model::excerpt;
use npu_agent_model::{Pod, Pods};

/// Volcano schedules a pod again if its failure has one of these two words.
const NO_CHIP: &str = "NoNPUResource";
const NOT_MADE: &str = "NPUSegmentFailed";
/// The name of a lease's note.
const POLICY: &str = "policy";

pub enum Refusal {
    Pod(String),
    Lease(LeaseError),
}

impl Refusal {
    pub fn words(&self, mode: Mode, pod: &Pod) -> String {
        let (word, why) = match self {
            Self::Pod(why) => (None, why.clone()),
            Self::Lease(error @ LeaseError::Failed(_)) => (Some(NOT_MADE), error.to_string()),
            Self::Lease(error) => (Some(NO_CHIP), error.to_string()),
        };
        let why = format!("pod {}: {why}", pod.name);
        match word.filter(|_| mode == Mode::Cores) {
            Some(word) => format!("{word}: {why}"),
            None => refusal(&why),
        }
    }
}

/// Under the vendor's runtime these tell frameworks how many devices a pod with cores has.
pub fn rank_variables(devices: usize) -> impl Iterator<Item = (String, String)> {
    const COUNTS: [&str; 6] = [
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        "MS_WORKER_NUM",
        "MS_LOCAL_WORKER",
        "CM_WORKER_SIZE",
        "CM_LOCAL_WORKER",
    ];
    let ranks = Vec::from_iter((0..devices).map(|rank| rank.to_string())).join(",");
    let counts = COUNTS.map(|name| (name.to_owned(), devices.to_string()));
    counts.into_iter().chain([("LOCAL_RANK".to_owned(), ranks)])
}

/// A pod that the vendor's plugin put on this chip. Only its annotation says so.
pub fn unleased_user<'a>(snapshot: &Snapshot, pods: &'a Pods, chip: &ChipView) -> Option<&'a Pod> {
    let resource = if snapshot.mode == Mode::Cores { CORE_RESOURCE } else { &chip.device.resource };
    pods.values().map(|pod| &**pod).find(|pod| {
        let named = |list: &String| split(list).any(|id| id == chip.device.id.0);
        pod.started
            && !pod.finished
            && !snapshot.leases.contains_key(&pod.uid)
            && pod.requests_for(resource).next().is_some()
            && pod.annotations.get(REAL).is_some_and(named)
    })
}

impl Admission<'_> {
    /// The lease that gives `size` ids to the pod, and its quota under soft sharing.
    pub fn lease_for(
        &self,
        pod: &Pod,
        ids: &BTreeSet<DeviceId>,
        size: usize,
    ) -> Result<(Lease, Option<Quota>), Refusal> {
        if pod.requests_for(self.resource).filter(|ask| ask.listed).count() > 1 {
            return Err(Refusal::Pod(format!("only one container may ask for {}", self.resource)));
        }
        let (parts, quota) = match self.snapshot.mode {
            Mode::Cores => (self.cores(pod, size)?, None),
            _ => self.share(pod, size).map(|(part, quota)| (vec![part], Some(quota)))?,
        };
        for chip in parts.iter().filter_map(|part| self.snapshot.chip(&part.chip)) {
            if let Some(other) = unleased_user(self.snapshot, self.pods, chip) {
                let why = format!("{} is held by pod {}", chip.device.id, other.name);
                return Err(Refusal::Lease(LeaseError::Unavailable(why)));
            }
        }
        let owner = Owner::Pod { uid: pod.uid.clone(), name: pod.name.clone(), ids: ids.clone() };
        let mut lease = Lease::new(pod.uid.clone(), owner, parts);
        lease.notes.extend(quota.map(|it| (POLICY.to_owned(), it.policy.to_owned())));
        Ok((lease, quota))
    }

    /// The annotation is `0-vir02` for a vNPU, or `0,1` for whole chips.
    fn cores(&self, pod: &Pod, size: usize) -> Result<Vec<LeaseItem>, Refusal> {
        let Some(text) = pod.annotations.get(CORE_RESOURCE) else {
            return Err(Refusal::Pod(format!("Volcano has not annotated it with {CORE_RESOURCE}")));
        };
        let malformed = || {
            Refusal::Pod(format!(
                "its annotation {:?} is neither like 0-vir02 nor 0,1",
                excerpt(text)
            ))
        };
        let chip = |number: &str| {
            let physical: u32 = number.trim().parse().map_err(|_| malformed())?;
            let found = self.snapshot.chips.iter().find(|it| it.device.physical.0 == physical);
            let unknown = || LeaseError::UnknownChip(DeviceId(physical.to_string()));
            found.map(|it| &it.device).ok_or_else(|| Refusal::Lease(unknown()))
        };
        let (mut parts, mut cores) = (Vec::<LeaseItem>::new(), 0);
        if let Some((number, template)) = text.split_once('-') {
            let (chip, template) = (chip(number)?, template.trim().to_ascii_lowercase());
            let digits = template.strip_prefix("vir").and_then(|it| it.split('_').next());
            cores = digits.and_then(|it| it.parse().ok()).ok_or_else(malformed)?;
            parts.push(LeaseItem::new(chip.id.clone(), Extent::Partition { template }));
        } else {
            for number in split(text) {
                let chip = chip(number)?;
                if parts.iter().any(|part| part.chip == chip.id) {
                    return Err(Refusal::Pod(format!("its annotation names {} twice", chip.id)));
                }
                cores += chip.identity.splittable_cores.unwrap_or(0) as usize;
                parts.push(LeaseItem::new(chip.id.clone(), Extent::Whole));
            }
        }
        if cores != size {
            let why = format!("its annotation is for {cores} cores, and it asks for {size}");
            return Err(Refusal::Pod(why));
        }
        Ok(parts)
    }

    fn share(&self, pod: &Pod, size: usize) -> Result<(LeaseItem, Quota), Refusal> {
        let quota = Quota::of(pod).map_err(Refusal::Pod)?;
        if quota.percent as usize != size {
            let why = format!("its aicoreQuota is {}, and it asks for {size}", quota.percent);
            return Err(Refusal::Pod(why));
        }
        let [chip] = self.chosen(pod).map_err(Refusal::Pod)?.unwrap_or_default()[..] else {
            return Err(Refusal::Pod(format!(
                "its annotation {} must name one chip",
                self.resource
            )));
        };
        // The pods of a chip take turns by one rule.
        let others = chip.leases.iter().filter_map(|it| Some((&it.owner, it.notes.get(POLICY)?)));
        if let Some((owner, policy)) = others.into_iter().find(|(_, it)| *it != quota.policy) {
            let why = format!("{owner} shares {} under the policy {policy}", chip.device.id);
            return Err(Refusal::Lease(LeaseError::Unavailable(why)));
        }
        let portion = Extent::Share { percent: quota.percent, memory_mib: quota.memory_mib };
        Ok((LeaseItem::new(chip.device.id.clone(), portion), quota))
    }
}
