//! What a claim can be given: a whole chip, or a partition that somebody else has made.

use std::collections::BTreeSet;

use npu_hal::{Access, DeviceId, Template};

use npu_agent_model::{ChipView, ContainerRef, Lease, Owner, PartitionView, PodName, Snapshot};

/// A device's name is a DNS label.
const MAX_NAME: usize = 63;

#[derive(Clone, Copy)]
pub struct Unit<'a> {
    pub chip: &'a ChipView,
    pub partition: Option<&'a PartitionView>,
}

/// Each chip, split or not, and then its static partitions.
pub fn all(snapshot: &Snapshot) -> impl Iterator<Item = Unit<'_>> {
    snapshot.chips.iter().flat_map(|chip| {
        let partitions = chip.partitions.iter().filter(|it| !it.made).map(Some);
        [None].into_iter().chain(partitions).map(move |partition| Unit { chip, partition })
    })
}

pub fn find<'a>(snapshot: &'a Snapshot, name: &str) -> Option<Unit<'a>> {
    all(snapshot).find(|unit| unit.name() == name)
}

/// The leases of prepared claims. Their notes give each device's request, by the device's name.
pub fn claims(snapshot: &Snapshot) -> impl Iterator<Item = &Lease> {
    snapshot.leases.values().map(|it| &**it).filter(|it| matches!(it.owner, Owner::Claim { .. }))
}

/// The id of a claimed device that the core cannot tell from a lease: a static partition, or a
/// chip whose lease is lost.
pub fn unleased_id(snapshot: &Snapshot, name: &str) -> Option<DeviceId> {
    let unit = find(snapshot, name)?;
    (unit.partition.is_some() || unit.claim(snapshot).is_none()).then(|| unit.id().clone())
}

impl<'a> Unit<'a> {
    pub fn id(self) -> &'a DeviceId {
        self.partition.map_or(&self.chip.device.id, |it| &it.partition.id)
    }

    pub fn name(self) -> String {
        let label = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
        let name: String = self.id().0.chars().take(MAX_NAME).map(label).collect();
        name.trim_matches('-').to_owned()
    }

    pub fn template(self) -> Option<&'a Template> {
        self.partition.map(|it| &it.partition.template)
    }

    pub fn holders(self) -> &'a [ContainerRef] {
        self.partition.map_or(&*self.chip.holders, |it| &it.holders)
    }

    pub fn claim(self, snapshot: &Snapshot) -> Option<&Lease> {
        let name = self.name();
        claims(snapshot).find(|lease| lease.notes.contains_key(&name))
    }

    /// What the containers of `lease` get for it. `None` while its partition does not exist.
    pub fn access(self, lease: &Lease) -> Option<&'a Access> {
        if let Some(it) = self.partition {
            return Some(&it.partition.access);
        }
        let Some((number, _)) = lease.items_on(&self.chip.device.id).next()?.partition() else {
            return Some(&self.chip.device.access);
        };
        let made = self.chip.partitions.iter().find(|it| it.made && it.partition.number == number);
        made.map(|it| &it.partition.access)
    }

    /// Why it can take no new claim. That a claim has it is no such reason: the scheduler knows.
    /// `from_plugin` are the pods that got their chips from a device plugin.
    pub fn obstacle(self, from_plugin: &BTreeSet<PodName>) -> Option<String> {
        let held = || {
            let holder = self.holders().iter().find(|it| from_plugin.contains(&it.pod_name()))?;
            Some(format!("{} is held by pod {holder}", self.id()))
        };
        let split = || {
            let other = self.chip.partitions.iter().find(|it| !it.made && self.partition.is_none());
            other.map(|it| format!("{} has the vNPU {}", self.id(), it.partition.id))
        };
        self.chip.unfit().or_else(split).or_else(held)
    }
}
