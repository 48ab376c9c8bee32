//! A pod's quota under soft sharing, and the file from which the vendor's vCANN runtime reads it.

use npu_agent_model::{ChipView, Extent, Pod, SOFT_SHARES};

use crate::pod_error::PodError;

const ANNOTATION_PREFIX: &str = "huawei.com/scheduler.softShareDev.";
/// The quota file numbers them in this order, from 1.
const POLICIES: [&str; 3] = ["fixed-share", "elastic", "best-effort"];

pub const QUOTA_FILE: &str = "npu_info.config";
/// Where a container finds its quota file.
pub const QUOTA_DIRECTORY: &str = "/etc/enpu/vcann-rt/";
/// Where a container finds the directory that all pods on its chip share.
pub const SHARED_DIRECTORY: &str = "/dev/shm";

/// No text is copied into this from the annotations, so a pod cannot add a line to its quota file.
#[derive(Clone, Copy)]
pub struct Quota {
    pub percent: u32,
    pub memory_mib: u64,
    pub policy: &'static str,
}

fn annotation<'a>(pod: &'a Pod, name: &str) -> Result<&'a str, PodError> {
    let key = format!("{ANNOTATION_PREFIX}{name}");
    match pod.annotations.get(&key) {
        Some(text) => Ok(text.trim()),
        None => Err(PodError::MissingAnnotation(key)),
    }
}

fn positive_number(pod: &Pod, name: &'static str) -> Result<u32, PodError> {
    let text = annotation(pod, name)?;
    match text.parse() {
        Ok(number) if number > 0 => Ok(number),
        _ => Err(PodError::InvalidQuota { name, text: text.to_owned() }),
    }
}

impl Quota {
    pub fn of(pod: &Pod) -> Result<Self, PodError> {
        let policy_name = annotation(pod, "policy")?;
        let percent = positive_number(pod, "aicoreQuota")?;
        let memory_mib = positive_number(pod, "hbmQuota")?.into();
        match POLICIES.into_iter().find(|known| known.eq_ignore_ascii_case(policy_name)) {
            Some(policy) => Ok(Self { percent, memory_mib, policy }),
            None => Err(PodError::UnknownPolicy { text: policy_name.to_owned(), known: &POLICIES }),
        }
    }

    /// The text of the quota file. `share` is the pod's index among the pods on its chip.
    pub fn file(&self, chip: u32, share: u32, die: &str) -> String {
        let Self { percent, memory_mib, policy } = self;
        let policy = 1 + POLICIES.iter().take_while(|known| *known != policy).count();
        format!(
            "physical-npu-id={chip}\nvirtual-npu-id={share}\naicore-quota={percent}\n\
             memory-quota={memory_mib}\nshm-id={die}\nscheduling-policy={policy}"
        )
    }
}

/// Whether a chip has both cores and memory left.
pub fn has_room(chip: &ChipView) -> bool {
    let mut used_percent = 0;
    let mut used_mib = 0;
    for item in chip.leases.iter().flat_map(|lease| lease.items_on(&chip.device.id)) {
        if let Extent::Share { percent, memory_mib } = item.extent {
            used_percent = percent.saturating_add(used_percent);
            used_mib = memory_mib.saturating_add(used_mib);
        }
    }
    used_percent < SOFT_SHARES && chip.device.identity.hbm_mib.is_none_or(|size| used_mib < size)
}
