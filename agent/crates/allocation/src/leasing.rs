//! Gives and ends leases, so that no chip, and no room on one, is given twice.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use npu_hal::DeviceId;
use serde::{Deserialize, Serialize};

use super::chip::Chip;
use super::occupancy::UseKind;
use super::partitions::{ManagedVnpu, cores_in};
use super::units::{SOFT_SHARES, cores};
use super::{
    Core, DriverState, LeasedDevice, ContainerRef, Lease, LeaseError, Leases, Moment, Owner, LeaseItem, PodEnd,
    Extent,
};
use npu_agent_model::excerpt;

/// What must be on disk before anybody acts on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AllocationState {
    pub leases: Leases,
    pub made: Vec<ManagedVnpu>,
}

impl AllocationState {
    pub fn is_empty(&self) -> bool {
        self.leases.is_empty() && self.made.is_empty()
    }
}

/// What a restart may forget about leases.
#[derive(Default)]
pub struct PendingLeases {
    /// The keys of those that no container can have been given yet.
    unanswered: BTreeSet<String>,
    /// The uids of pods that the API server no longer has.
    deleted: BTreeSet<String>,
    /// The number of the memory in which the books last changed.
    pub revision: u64,
}

/// Why a lease cannot be used now.
#[derive(Clone, Debug, PartialEq)]
pub enum LeaseRefusal {
    /// Work is under way that should remove it.
    Passing(LeaseError),
    /// Somebody has the room, as far as we have heard.
    Taken(LeaseError),
    Final(LeaseError),
}

fn taken(why: String) -> LeaseRefusal {
    LeaseRefusal::Occupied(LeaseError::Unavailable(why))
}

fn failed(why: String) -> LeaseRefusal {
    LeaseRefusal::Final(LeaseError::Failed(why))
}

fn under_way(why: String) -> LeaseRefusal {
    LeaseRefusal::Pending(LeaseError::Failed(why))
}

impl Core {
    pub(super) fn leases_on<'a>(
        &'a self,
        chip: &'a DeviceId,
    ) -> impl Iterator<Item = &'a Arc<Lease>> {
        self.books.leases.values().filter(move |lease| lease.items_on(chip).next().is_some())
    }

    pub(super) fn books_stored(&self) -> bool {
        self.books == self.remembered.books && self.stored >= self.leasing.revision
    }

    /// Takes the lease if it is new, and says how far it has got. Ask until that is settled, and
    /// call [`Self::abandon`] on giving up.
    pub fn lease(&mut self, mut asked: Lease, now: Moment) -> Result<Vec<LeasedDevice>, LeaseRefusal> {
        self.supersede(&asked.owner);
        let key = asked.key.clone();
        if self.books.leases.get(&key).is_some_and(|known| self.lost_a_number(known)) {
            self.abandon(&key);
        }
        if let Some(known) = self.books.leases.get_mut(&key) {
            let wish = |it: &Lease| {
                Vec::from_iter(it.parts.iter().map(|it| (it.chip.clone(), it.extent.clone())))
            };
            if known.owner.uid() != asked.owner.uid() || wish(known) != wish(&asked) {
                let why = format!("{} has a lease already, and for something else", known.owner);
                return Err(LeaseRefusal::Final(LeaseError::Unavailable(why)));
            }
            if let (Owner::Pod { ids, .. }, Owner::Pod { ids: more, .. }) =
                (&mut Arc::make_mut(known).owner, asked.owner)
            {
                ids.extend(more);
            }
        } else {
            for mut part in std::mem::take(&mut asked.parts) {
                part.number = self.find_room(&asked, &part, now)?;
                asked.parts.push(part);
            }
            self.intend(&asked);
            self.leasing.unanswered.insert(key.clone());
            self.books.leases.insert(key.clone(), Arc::new(asked));
        }
        let given = self.progress(&self.books.leases[&key])?;
        self.leasing.unanswered.remove(&key);
        Ok(given)
    }

    fn progress(&self, lease: &Lease) -> Result<Vec<LeasedDevice>, LeaseRefusal> {
        if !self.books_stored() {
            return Err(match &self.store_error {
                Some(error) => failed(format!("it cannot be recorded: {error}")),
                None => under_way("it cannot be recorded: the disk does not answer".to_owned()),
            });
        }
        let give = |part: &LeaseItem| {
            let unknown = || LeaseRefusal::Final(LeaseError::UnknownChip(part.chip.clone()));
            let chip = self.chips.get(&part.chip).ok_or_else(unknown)?;
            let partition = part.partition().map(|(number, _)| match self.own(chip, number) {
                Ok(Some(partition)) => Ok(partition.clone()),
                Ok(None) => Err(under_way(format!("{part} was not made in time"))),
                Err(why) => Err(failed(format!("{part} cannot be made: {why}"))),
            });
            let (device, number) = (chip.device.clone(), part.number);
            Ok(LeasedDevice { device, partition: partition.transpose()?, number })
        };
        lease.parts.iter().map(give).collect()
    }

    /// Checks one more part for `lease`, and chooses its number.
    fn find_room(&self, lease: &Lease, part: &LeaseItem, now: Moment) -> Result<Option<u32>, LeaseRefusal> {
        let id = &part.chip;
        let chip = self.chips.get(id);
        let any_opening = || self.any_driver_opening();
        if chip.map_or_else(any_opening, |chip| self.driver_is(chip, DriverState::Opening)) {
            let why = "the driver is being opened".to_owned();
            return Err(LeaseRefusal::Pending(LeaseError::Unavailable(why)));
        }
        let chip = chip.ok_or_else(|| LeaseRefusal::Final(LeaseError::UnknownChip(id.clone())))?;
        if let Some(why) = self.view(chip, now).unfit() {
            return Err(LeaseRefusal::Final(LeaseError::Unavailable(why)));
        }
        let own = |holder: &ContainerRef| match &lease.owner {
            Owner::Pod { name, .. } => *name == holder.pod_name(),
            claim => self.is_claimant(claim, holder),
        };
        // Static partitions are counted below, and shares from another mode make the chip unfit.
        let exclusive = |seat: &UseKind| matches!(seat, UseKind::Whole | UseKind::Joint);
        let seats = chip.occupancy.seats();
        if let Some((holder, _)) = seats.iter().find(|(it, seat)| exclusive(seat) && !own(it)) {
            return Err(taken(format!("{id} is held by pod {holder}")));
        }
        let all = self.books.leases.values().map(|it| &**it).chain([lease]);
        let others: Vec<_> =
            all.flat_map(|it| it.items_on(id).map(move |part| (&it.owner, part))).collect();
        let mix = |other: &LeaseItem| {
            matches!(
                (&other.extent, &part.extent),
                (Extent::Share { .. }, Extent::Share { .. })
                    | (Extent::Partition { .. }, Extent::Partition { .. })
            )
        };
        if let Some((owner, other)) = others.iter().find(|(_, other)| !mix(other)) {
            return Err(taken(format!("{owner} has {other}")));
        }
        let others: Vec<_> = others.into_iter().map(|(_, part)| part).collect();
        match &part.extent {
            Extent::Whole => self.unsplit(chip).map(|()| None),
            Extent::Share { percent, memory_mib } => {
                self.unsplit(chip)?;
                room_for_share(chip, &others, *percent, *memory_mib).map(Some)
            }
            Extent::Partition { template } => {
                self.room_for_partition(chip, lease, &others, template).map(Some)
            }
        }
    }

    fn unsplit(&self, chip: &Chip) -> Result<(), LeaseRefusal> {
        let (id, partitions) = (&chip.device.id, &chip.partitions);
        let split = |why| LeaseError::Unavailable(format!("{id} {why}"));
        if let Some(why) = &partitions.unknown {
            return Err(LeaseRefusal::Pending(split(format!("may have vNPUs: {why}"))));
        }
        let stays = |number| !self.mode.makes_partitions() || !self.made(id, number);
        match partitions.listed.iter().find(|it| stays(it.number)) {
            Some(foreign) => Err(LeaseRefusal::Final(split(format!("has the vNPU {}", foreign.id)))),
            None if partitions.listed.is_empty() && !self.is_changing(id) => Ok(()),
            None => Err(LeaseRefusal::Pending(split("has a vNPU that is not destroyed yet".into()))),
        }
    }

    fn room_for_partition(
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
        let Some(wanted) = chip.template_cores(template) else {
            let known = Vec::from_iter(device.templates.iter().map(|it| it.name.as_str()));
            let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
            let template = excerpt(template);
            return Err(failed(format!("{id} has no template {template:?}; it has {known}")));
        };
        if let Some(why) = &chip.partitions.unknown {
            return Err(under_way(format!("the vNPUs of {id} are not known: {why}")));
        }
        let foreign = chip.partitions.listed.iter().filter(|it| !self.made(id, it.number));
        let templates = others.iter().filter_map(|it| it.partition()).map(|(_, name)| name);
        let used = chip.cores_of(templates).saturating_add(cores_in(foreign));
        let free = cores(device).saturating_sub(used);
        if wanted > free {
            return Err(taken(format!(
                "{id} has {free} cores free, and {template} needs {wanted}"
            )));
        }
        let number = self.free_number(chip, lease, template);
        number.ok_or_else(|| taken(format!("{id} has no vNPU number free")))
    }

    pub fn end_lease(&mut self, key: &str) {
        self.end_leases(|lease| lease.key == key);
    }

    /// Ends a lease that came to nothing. One that a container may have been given stays.
    pub fn abandon(&mut self, key: &str) {
        if self.leasing.unanswered.contains(key) {
            self.end_lease(key);
        }
    }

    pub(super) fn end_leases(&mut self, ended: impl Fn(&Lease) -> bool) {
        let (leases, PendingLeases { unanswered, deleted, .. }) =
            (&mut self.books.leases, &mut self.leasing);
        leases.retain(|_, lease| !ended(lease));
        unanswered.retain(|key| leases.contains_key(key));
        deleted.retain(|uid| leases.values().any(|lease| lease.owner.uid() == uid));
    }

    /// Kubelet gives an id again only once the pod that had it is over.
    fn supersede(&mut self, new: &Owner) {
        let Owner::Pod { uid, ids, .. } = new else { return };
        self.end_leases(|lease| {
            matches!(&lease.owner, Owner::Pod { uid: old, ids: had, .. }
                if old != uid && !had.is_disjoint(ids))
        });
    }

    /// Kubelet's listing alone ends nothing: after a start it lacks pods that are running, for as
    /// long as kubelet cannot reach the API server.
    pub(super) fn pod_ended(&mut self, uid: String, how: PodEnd) {
        self.leasing.deleted.insert(uid.clone());
        self.end_leases(|lease| how == PodEnd::Finished && lease.owner.uid() == uid);
    }

    pub(super) fn end_deleted(&mut self, listed: &[(DeviceId, ContainerRef)]) {
        let deleted = self.leasing.deleted.clone();
        let holders: BTreeMap<_, _> = listed.iter().map(|(id, holder)| (id, holder)).collect();
        self.end_leases(|lease| {
            let Owner::Pod { uid, name, ids } = &lease.owner else { return false };
            let held = |id| holders.get(id).is_some_and(|holder| holder.pod_name() == *name);
            deleted.contains(uid) && !ids.iter().any(held)
        });
    }
}

fn room_for_share(
    chip: &Chip,
    others: &[&LeaseItem],
    percent: u32,
    memory_mib: u64,
) -> Result<u32, LeaseRefusal> {
    let id = &chip.device.id;
    let (mut free, mut free_mib) = (SOFT_SHARES, chip.device.identity.hbm_mib.unwrap_or(u64::MAX));
    for other in others {
        if let Extent::Share { percent, memory_mib } = other.extent {
            (free, free_mib) = (free.saturating_sub(percent), free_mib.saturating_sub(memory_mib));
        }
    }
    if percent > free {
        return Err(taken(format!("{id} has {free}% free, and not {percent}%")));
    } else if memory_mib > free_mib {
        return Err(taken(format!("{id} has {free_mib} MiB free, and not {memory_mib}")));
    }
    let unused = (0..SOFT_SHARES).find(|n| others.iter().all(|it| it.number != Some(*n)));
    unused.ok_or_else(|| taken(format!("{id} has {SOFT_SHARES} shares already")))
}
