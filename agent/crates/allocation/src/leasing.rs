//! Decides whether there is room for a lease, so that no chip and no part of one is given twice.

use npu_agent_model::{
    ContainerRef, Extent, Lease, LeaseError, LeaseItem, LeaseRefusal, LeasedDevice, Mode, Owner,
    SOFT_SHARES, VnpuId, excerpt, splittable_cores,
};

use crate::chip::{Chip, Chips};
use crate::lease_table::LeaseTable;
use crate::partitions::{ManagedVnpus, Progress};
use crate::users::ChipUsers;

/// Whether a chip can take a new lease, apart from the room on it. The core knows this.
pub enum Fitness {
    Fit,
    /// Its driver is still being opened, so the chip may yet appear or prove fit.
    DriverOpening,
    UnknownChip,
    Unfit(String),
}

fn unknown_chip(item: &LeaseItem) -> LeaseRefusal {
    LeaseRefusal::Final(LeaseError::UnknownChip(item.chip.clone()))
}

fn occupied(why: String) -> LeaseRefusal {
    LeaseRefusal::Occupied(LeaseError::Unavailable(why))
}

pub fn failed(why: String) -> LeaseRefusal {
    LeaseRefusal::Final(LeaseError::Failed(why))
}

pub fn under_way(why: String) -> LeaseRefusal {
    LeaseRefusal::Pending(LeaseError::Failed(why))
}

/// Whether two items can be on one chip.
fn can_coexist(one: &Extent, other: &Extent) -> bool {
    matches!(
        (one, other),
        (Extent::Share { .. }, Extent::Share { .. })
            | (Extent::Partition { .. }, Extent::Partition { .. })
    )
}

pub struct Leasing<'a> {
    pub mode: Mode,
    pub chips: &'a Chips,
    pub leases: &'a LeaseTable,
    pub vnpus: &'a ManagedVnpus,
    /// Every container that uses a claim, with the claim's name.
    pub claimants: &'a [(String, ContainerRef)],
}

impl Leasing<'_> {
    fn chip_of(&self, item: &LeaseItem) -> Result<&Chip, LeaseRefusal> {
        self.chips.get(&item.chip).ok_or_else(|| unknown_chip(item))
    }

    /// The device for one item of a stored lease, once it exists.
    pub fn device(&self, item: &LeaseItem) -> Result<LeasedDevice, LeaseRefusal> {
        let chip = self.chip_of(item)?;
        let partition = match item.partition().map(|(number, _)| self.vnpus.progress(chip, number))
        {
            None => None,
            Some(Progress::Ready(vnpu)) => Some(vnpu.clone()),
            Some(Progress::Waiting) => {
                return Err(under_way(format!("{item} was not made in time")));
            }
            Some(Progress::Failed(why)) => {
                return Err(failed(format!("{item} cannot be made: {why}")));
            }
        };
        Ok(LeasedDevice { device: chip.device.clone(), partition, number: item.number })
    }

    /// Checks that `item` can be added to the new `lease`, and chooses the item's number.
    pub fn find_room(
        &self,
        lease: &Lease,
        item: &LeaseItem,
        fitness: &Fitness,
    ) -> Result<Option<u32>, LeaseRefusal> {
        match fitness {
            Fitness::Fit => {}
            Fitness::DriverOpening => {
                let why = "the driver is being opened".to_owned();
                return Err(LeaseRefusal::Pending(LeaseError::Unavailable(why)));
            }
            Fitness::UnknownChip => return Err(unknown_chip(item)),
            Fitness::Unfit(why) => {
                return Err(LeaseRefusal::Final(LeaseError::Unavailable(why.clone())));
            }
        }
        let (id, chip) = (&item.chip, self.chip_of(item)?);
        // Static vNPUs are counted below, and shares from another mode make the chip unfit.
        let users = ChipUsers { chip, leases: self.leases, vnpus: self.vnpus };
        if let Some(pod) = users.whole_holders().find(|pod| !self.belongs_to(pod, &lease.owner)) {
            return Err(occupied(format!("{id} is held by pod {pod}")));
        }
        let mut others = Vec::new();
        for other_lease in users.leases().map(|lease| &**lease).chain([lease]) {
            for other in other_lease.items_on(id) {
                if !can_coexist(&other.extent, &item.extent) {
                    return Err(occupied(format!("{} has {other}", other_lease.owner)));
                }
                others.push(other);
            }
        }
        match &item.extent {
            Extent::Whole => self.check_unsplit(chip).map(|()| None),
            Extent::Share { percent, memory_mib } => {
                self.check_unsplit(chip)?;
                room_for_share(chip, &others, *percent, *memory_mib).map(Some)
            }
            Extent::Partition { template } => {
                self.room_for_vnpu(chip, lease, &others, template).map(Some)
            }
        }
    }

    fn belongs_to(&self, container: &ContainerRef, owner: &Owner) -> bool {
        match owner {
            Owner::Pod { name, .. } => *name == container.pod_name(),
            Owner::Claim { namespace, name, .. } => {
                container.namespace == *namespace
                    && self.claimants.iter().any(|(claim, user)| claim == name && user == container)
            }
        }
    }

    fn check_unsplit(&self, chip: &Chip) -> Result<(), LeaseRefusal> {
        let id = &chip.device.id;
        let unavailable = |why: &str| LeaseError::Unavailable(format!("{id} {why}"));
        if let Some(why) = &chip.vnpus_unknown {
            return Err(LeaseRefusal::Pending(unavailable(&format!("may have vNPUs: {why}"))));
        }
        let will_stay = |number| !self.mode.makes_partitions() || !self.vnpus.is_ours(chip, number);
        if let Some(vnpu) = chip.vnpus.iter().find(|vnpu| will_stay(vnpu.number)) {
            return Err(LeaseRefusal::Final(unavailable(&format!("has the vNPU {}", vnpu.id))));
        }
        if !chip.vnpus.is_empty() || self.vnpus.is_changing(id) {
            return Err(LeaseRefusal::Pending(unavailable("has a vNPU that is not destroyed yet")));
        }
        Ok(())
    }

    fn room_for_vnpu(
        &self,
        chip: &Chip,
        lease: &Lease,
        others: &[&LeaseItem],
        template: &str,
    ) -> Result<u32, LeaseRefusal> {
        let (device, id) = (&chip.device, &chip.device.id);
        if !self.mode.makes_partitions() {
            return Err(failed("making vNPUs is off; the setting is dynamic-vnpu".to_owned()));
        }
        let Some(needed) = chip.template_cores(template) else {
            let known: Vec<_> = device.templates.iter().map(|known| known.name.as_str()).collect();
            let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
            let template = excerpt(template);
            return Err(failed(format!("{id} has no template {template:?}; it has {known}")));
        };
        if let Some(why) = &chip.vnpus_unknown {
            return Err(under_way(format!("the vNPUs of {id} are not known: {why}")));
        }
        // A template that the chip does not list may take all of its cores.
        let leased = others.iter().filter_map(|other| other.partition());
        let leased =
            leased.map(|(_, name)| chip.template_cores(name).unwrap_or(splittable_cores(device)));
        let foreign = chip.vnpus.iter().filter(|vnpu| !self.vnpus.is_ours(chip, vnpu.number));
        let free = chip.free_cores(leased.chain(foreign.map(|vnpu| vnpu.template.cores)));
        if needed > free {
            let why = format!("{id} has {free} cores free, and {template} needs {needed}");
            return Err(occupied(why));
        }
        let mut chosen: Vec<_> = self.leases.wanted_vnpus().map(|(vnpu, _)| vnpu.number).collect();
        chosen.extend(lease.items.iter().filter_map(|item| Some(item.partition()?.0)));
        let is_free = |number: &u32| {
            !chosen.contains(number)
                && self.vnpus.is_usable(&VnpuId::new(id, *number), template, self.chips)
        };
        let number = device.partition_numbers.clone().find(is_free);
        number.ok_or_else(|| occupied(format!("{id} has no vNPU number free")))
    }
}

fn room_for_share(
    chip: &Chip,
    others: &[&LeaseItem],
    percent: u32,
    memory_mib: u64,
) -> Result<u32, LeaseRefusal> {
    let id = &chip.device.id;
    let mut free_percent = SOFT_SHARES;
    let mut free_mib = chip.device.identity.hbm_mib.unwrap_or(u64::MAX);
    for other in others {
        if let Extent::Share { percent, memory_mib } = other.extent {
            free_percent = free_percent.saturating_sub(percent);
            free_mib = free_mib.saturating_sub(memory_mib);
        }
    }
    if percent > free_percent {
        return Err(occupied(format!("{id} has {free_percent}% free, and not {percent}%")));
    }
    if memory_mib > free_mib {
        return Err(occupied(format!("{id} has {free_mib} MiB free, and not {memory_mib}")));
    }
    let is_unused = |number: &u32| others.iter().all(|other| other.number != Some(*number));
    let number = (0..SOFT_SHARES).find(is_unused);
    number.ok_or_else(|| occupied(format!("{id} has {SOFT_SHARES} shares already")))
}
