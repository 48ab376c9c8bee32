//! What allocation keeps for each chip: its usage and the vNPUs that the driver lists on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use npu_agent_model::{Cause, EndCondition, Impact, Reason, Timestamp, splittable_cores};
use npu_agent_state::PersistedChip;
use npu_hal::{Device, DeviceId, Error, ErrorKind, Partition};

use crate::usage::ChipUsage;

pub type Chips = BTreeMap<DeviceId, Chip>;

pub struct Chip {
    pub device: Arc<Device>,
    pub usage: ChipUsage,
    pub vnpus: Vec<Arc<Partition>>,
    /// Why `vnpus` may be out of date.
    pub vnpus_unknown: Option<String>,
    /// Since when the driver has refused to list the vNPUs.
    listing_fails: Option<Timestamp>,
    /// Who got the chip under another mode, and since when that has been known.
    pub other_mode: Option<(String, Timestamp)>,
}

impl Chip {
    pub fn restore(stored: &PersistedChip) -> Self {
        Self {
            device: stored.device.clone(),
            usage: ChipUsage::restore(&stored.usage),
            vnpus: stored.partitions.clone(),
            vnpus_unknown: Some("the driver has not listed them yet".to_owned()),
            listing_fails: None,
            other_mode: None,
        }
    }

    pub fn save(&self, stored: &mut PersistedChip) {
        stored.usage = self.usage.save();
        stored.partitions.clone_from(&self.vnpus);
    }

    pub fn set_vnpus(&mut self, listed: &Result<Vec<Partition>, Error>, now: Timestamp) {
        match listed {
            Err(error) if error.kind != ErrorKind::Unsupported => {
                self.vnpus_unknown = Some(error.to_string());
                // A chip that is gone is withheld for that reason already.
                if error.kind == ErrorKind::Gone {
                    self.listing_fails = None;
                } else {
                    self.listing_fails.get_or_insert(now);
                }
            }
            _ => {
                self.vnpus = listed.iter().flatten().cloned().map(Arc::new).collect();
                self.vnpus_unknown = None;
                self.listing_fails = None;
            }
        }
    }

    pub fn vnpu(&self, number: u32) -> Option<&Arc<Partition>> {
        self.vnpus.iter().find(|vnpu| vnpu.number == number)
    }

    pub fn template_cores(&self, name: &str) -> Option<u32> {
        let template = self.device.templates.iter().find(|template| template.name == name);
        template.map(|template| template.cores)
    }

    /// The cores that remain if `used` are taken.
    pub fn free_cores(&self, used: impl Iterator<Item = u32>) -> u32 {
        used.fold(splittable_cores(&self.device), u32::saturating_sub)
    }

    /// A chip that may have vNPUs must not be given whole. vNPUs that are known stay in service.
    pub fn maybe_split_reason(&self) -> Option<Reason> {
        Some(Reason {
            since: self.listing_fails.filter(|_| self.vnpus.is_empty())?,
            cause: Cause::MaybeSplit(self.vnpus_unknown.clone()?),
            impact: Impact::Withhold,
            end_condition: EndCondition::Described("ends when the driver lists them"),
        })
    }

    pub fn other_mode_reason(&self) -> Option<Reason> {
        let (owner, since) = self.other_mode.clone()?;
        Some(Reason {
            cause: Cause::OtherMode(owner),
            impact: Impact::Withhold,
            since,
            end_condition: EndCondition::Described(
                "ends with the pod, or after it with `npu-agent release`",
            ),
        })
    }
}
