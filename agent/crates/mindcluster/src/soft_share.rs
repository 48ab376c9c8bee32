//! A pod's quota under soft sharing, and the file from which the vendor's vCANN runtime reads it.

use npu_agent_model::{ChipView, Extent, SOFT_SHARES};
use npu_agent_model::excerpt;
use npu_agent_model::Pod;

const PREFIX: &str = "huawei.com/scheduler.softShareDev.";
/// The file numbers them from 1.
const POLICIES: [&str; 3] = ["fixed-share", "elastic", "best-effort"];

pub const QUOTA_FILE: &str = "npu_info.config";
/// Where a container finds that file, and the one that its chip's pods share.
pub const QUOTA_FOLDER: &str = "/etc/enpu/vcann-rt/";
pub const SHARED_FOLDER: &str = "/dev/shm";

/// It holds none of the annotations' own text, so a pod cannot add a line to its file.
#[derive(Clone, Copy)]
pub struct Quota {
    pub percent: u32,
    pub memory_mib: u64,
    pub policy: &'static str,
}

impl Quota {
    pub fn of(pod: &Pod) -> Result<Self, String> {
        let text = |name: &str| {
            let found = pod.annotations.get(&format!("{PREFIX}{name}"));
            found.map(|it| it.trim()).ok_or_else(|| format!("it has no annotation {PREFIX}{name}"))
        };
        let number = |name: &str| {
            let text = text(name)?;
            let number = text.parse::<u32>().ok().filter(|it| *it > 0);
            number.ok_or_else(|| {
                format!("its {name} {:?} is not a whole number above 0", excerpt(text))
            })
        };
        let named = text("policy")?;
        let policy = POLICIES.into_iter().find(|it| it.eq_ignore_ascii_case(named));
        let unknown =
            || format!("its policy {:?} is not one of {}", excerpt(named), POLICIES.join(", "));
        Ok(Self {
            percent: number("aicoreQuota")?,
            memory_mib: number("hbmQuota")?.into(),
            policy: policy.ok_or_else(unknown)?,
        })
    }

    /// `share` tells the pod from the others on its chip.
    pub fn file(&self, chip: u32, share: u32, die: &str) -> String {
        let Self { percent, memory_mib, policy } = self;
        let policy = 1 + POLICIES.iter().take_while(|it| *it != policy).count();
        format!(
            "physical-npu-id={chip}\nvirtual-npu-id={share}\naicore-quota={percent}\n\
             memory-quota={memory_mib}\nshm-id={die}\nscheduling-policy={policy}"
        )
    }
}

/// Whether a chip has both cores and memory left.
pub fn has_room(chip: &ChipView) -> bool {
    let (mut cores, mut memory) = (0, 0);
    for part in chip.leases.iter().flat_map(|lease| lease.items_on(&chip.device.id)) {
        if let Extent::Share { percent, memory_mib } = part.extent {
            (cores, memory) = (percent.saturating_add(cores), memory_mib.saturating_add(memory));
        }
    }
    cores < SOFT_SHARES && chip.device.identity.hbm_mib.is_none_or(|size| memory < size)
}
