//! What kubelet is offered: the chips, divided into ids as the node's mode says.

use std::collections::{BTreeMap, BTreeSet};

use npu_hal::DeviceId;

use crate::ids::{KubeletId, ShareId};
use crate::lease::{Lease, Owner};
use crate::mode::{CORE_RESOURCE, Mode, SOFT_SHARES, splittable_cores};
use crate::pod::PodName;
use crate::snapshot::{ChipView, PartitionView, Snapshot};

/// One id of kubelet's.
#[derive(Clone, Debug)]
pub struct Unit<'a> {
    pub id: KubeletId,
    /// The chip that the id stands for now, and whose health it has.
    pub chip: &'a ChipView,
    /// That of the chip which the id is named after, so it never changes.
    pub numa_node: Option<u32>,
    /// Set for a static partition.
    pub partition: Option<&'a PartitionView>,
    /// The lease that has this id.
    pub lease: Option<&'a Lease>,
}

/// An id whose pod the agent knows from its own records, and so by UID.
pub struct RecordedId<'a> {
    pub id: &'a KubeletId,
    pub pod: &'a PodName,
    pub uid: &'a str,
}

impl<'a> Unit<'a> {
    fn new(id: KubeletId, chip: &'a ChipView) -> Self {
        Self { id, chip, numa_node: chip.device.numa_node, partition: None, lease: None }
    }
}

impl Snapshot {
    /// What the device plugin registers. A resource whose chips are all split stays, with no units.
    pub fn resources(&self) -> BTreeSet<&str> {
        let of_chips = self.chips.iter().map(|chip| match self.mode.of(&chip.device) {
            Mode::Cores => CORE_RESOURCE,
            _ => chip.device.resource.as_str(),
        });
        let of_vnpus = self.static_partitions().map(|(_, vnpu)| vnpu.partition.resource.as_str());
        match self.mode {
            Mode::Claims { .. } => BTreeSet::new(),
            Mode::Cores => of_chips.collect(),
            _ => of_chips.chain(of_vnpus).collect(),
        }
    }

    /// How the ids of one of [`Self::resources`] are given out.
    pub fn mode_of(&self, resource: &str) -> Mode {
        self.chips_of(resource).next().map_or(self.mode, |chip| self.mode.of(&chip.device))
    }

    /// Whether ids of this resource can name our chips in any mode. Pods outlive a change of mode.
    pub fn is_ours(&self, resource: &str) -> bool {
        let offers_it = |chip: &ChipView| {
            chip.device.resource == resource
                || chip.partitions.iter().any(|vnpu| vnpu.partition.resource == resource)
        };
        resource == CORE_RESOURCE
            || self.awaited.contains(resource)
            || self.chips.iter().any(offers_it)
    }

    /// The ids that have a mapping or a lease. A mapping outlasts its pod.
    pub fn recorded_ids(&self) -> impl Iterator<Item = RecordedId<'_>> {
        let mut recorded = Vec::new();
        for (id, mapping) in self.id_mappings.iter() {
            recorded.push(RecordedId { id, pod: &mapping.pod, uid: &mapping.uid });
        }
        for lease in self.leases.values() {
            if let Owner::Pod { uid, name, ids } = &lease.owner {
                recorded.extend(ids.iter().map(|id| RecordedId { id, pod: name, uid }));
            }
        }
        recorded.into_iter()
    }

    /// Every id of one of [`Self::resources`].
    pub fn units<'a>(&'a self, resource: &str) -> impl Iterator<Item = Unit<'a>> + use<'a> {
        let unsplit: Vec<_> = self
            .chips
            .iter()
            .filter(|chip| chip.device.resource == resource && !chip.is_split())
            .collect();
        let mut units = match self.mode_of(resource) {
            Mode::Cores if resource == CORE_RESOURCE => return self.core_units().into_iter(),
            Mode::Cores | Mode::Claims { .. } => return Vec::new().into_iter(),
            Mode::Chips | Mode::Observed => {
                unsplit.iter().map(|chip| self.whole_unit(chip)).collect()
            }
            Mode::Shares(count) => share_units(&unsplit, count),
            Mode::SoftShares => self.follow_leases(share_units(&unsplit, SOFT_SHARES)),
        };
        // The driver, or a damaged state file, may list a vNPU twice.
        let mut listed = BTreeSet::new();
        for (chip, vnpu) in self.static_partitions() {
            if vnpu.partition.resource == resource && listed.insert(&vnpu.partition.id) {
                let id = KubeletId::named_after(&vnpu.partition.id);
                units.push(Unit { partition: Some(vnpu), ..Unit::new(id, chip) });
            }
        }
        units.into_iter()
    }

    /// A vNPU that the agent created is never offered: its lease may still be in use, and the
    /// agent may destroy it after a change of mode.
    fn static_partitions(&self) -> impl Iterator<Item = (&ChipView, &PartitionView)> {
        let all =
            self.chips.iter().flat_map(|chip| chip.partitions.iter().map(move |vnpu| (chip, vnpu)));
        all.filter(|(_, vnpu)| !vnpu.made)
    }

    fn whole_unit<'a>(&'a self, namesake: &'a ChipView) -> Unit<'a> {
        let id = KubeletId::named_after(&namesake.device.id);
        let chip = self.chips.iter().find(|chip| chip.kubelet_id == id).unwrap_or(namesake);
        Unit { chip, ..Unit::new(id, namesake) }
    }

    fn core_units(&self) -> Vec<Unit<'_>> {
        let mut units = Vec::new();
        for chip in &self.chips {
            for _ in 0..splittable_cores(&chip.device) {
                // Any core can stand for any chip, so a NUMA node would only mislead kubelet.
                let id = KubeletId::core(units.len());
                units.push(Unit { numa_node: None, ..Unit::new(id, chip) });
            }
        }
        self.follow_leases(units)
    }

    /// Points each leased id at its lease's chip, and then moves as few free ids as it takes for
    /// each chip to keep its number of ids. An unhealthy chip then makes exactly its pods' ids and
    /// its own free room unhealthy.
    fn follow_leases<'a>(&'a self, mut units: Vec<Unit<'a>>) -> Vec<Unit<'a>> {
        let mut leased = BTreeMap::new();
        for lease in self.leases.values() {
            let Owner::Pod { ids, .. } = &lease.owner else { continue };
            for (index, id) in ids.iter().enumerate() {
                let item = lease.items.get(index * lease.items.len() / ids.len());
                if let Some(chip) = item.and_then(|item| self.chip(&item.chip)) {
                    leased.insert(id, (&**lease, chip));
                }
            }
        }
        // For each chip, the ids that it has lost minus those that it has gained.
        let mut deficits = BTreeMap::<&DeviceId, i64>::new();
        for unit in &mut units {
            if let Some(&(lease, chip)) = leased.get(&unit.id) {
                *deficits.entry(&unit.chip.device.id).or_default() += 1;
                *deficits.entry(&chip.device.id).or_default() -= 1;
                unit.lease = Some(lease);
                unit.chip = chip;
            }
        }
        let mut short_of_ids = deficits
            .clone()
            .into_iter()
            .flat_map(|(id, deficit)| (0..deficit).map(move |_| id))
            .filter_map(|id| self.chip(id));
        for unit in units.iter_mut().filter(|unit| unit.lease.is_none()) {
            if let Some(deficit) = deficits.get_mut(&unit.chip.device.id)
                && *deficit < 0
            {
                *deficit += 1;
                unit.chip = short_of_ids.next().unwrap_or(unit.chip);
            }
        }
        units
    }
}

fn share_units<'a>(chips: &[&'a ChipView], count: u32) -> Vec<Unit<'a>> {
    let mut units = Vec::new();
    for chip in chips {
        for number in 0..count {
            let share = ShareId { chip: chip.device.id.clone(), number };
            units.push(Unit::new(share.kubelet_id(), chip));
        }
    }
    units
}
