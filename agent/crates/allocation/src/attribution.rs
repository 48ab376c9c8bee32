//! Works out what each id that kubelet lists stands for: a chip, a share of one or a partition.

use std::collections::BTreeMap;

use npu_hal::DeviceId;

use super::chip::Chip;
use super::occupancy::{UseKind, UsageContext};
use super::{Core, ContainerRef, Lease, Mode, Moment, Owner, PodName};

type Places = Vec<(DeviceId, UseKind)>;

fn places(lease: &Lease) -> Places {
    let seat = |part: &super::LeaseItem| UseKind::Leased(part.partition().map(|(number, _)| number));
    lease.parts.iter().map(|part| (part.chip.clone(), seat(part))).collect()
}

impl Core {
    /// What an id says by itself, whichever mode gave it out.
    pub(super) fn named_by(&self, id: &DeviceId) -> Option<(DeviceId, UseKind)> {
        let whole = self.chips.contains_key(id).then(|| (id.clone(), UseKind::Whole));
        let partition = || {
            self.chips.iter().find_map(|(chip_id, chip)| {
                let found = chip.partitions.listed.iter().find(|it| it.id == *id)?;
                Some((chip_id.clone(), UseKind::Partition(found.number)))
            })
        };
        let share = || {
            let (chip, number) = id.0.rsplit_once('-')?;
            let share = (DeviceId(chip.to_owned()), UseKind::Share(number.parse().ok()?));
            self.chips.contains_key(&share.0).then_some(share)
        };
        whole.or_else(share).or_else(partition)
    }

    /// Whether a container is known to use this claim.
    pub(super) fn is_claimant(&self, owner: &Owner, holder: &ContainerRef) -> bool {
        let Owner::Claim { namespace, name, .. } = owner else { return false };
        holder.namespace == *namespace
            && self.claimants.iter().any(|(claim, it)| claim == name && it == holder)
    }

    fn resolve(&self, id: DeviceId, holder: &ContainerRef) -> Option<(DeviceId, UseKind)> {
        let (chip, seat) = self.named_by(&self.ledger.chip(id, holder))?;
        let claimed = |it: &Lease| matches!(it.owner, Owner::Claim { .. });
        let seat = match seat {
            UseKind::Whole if self.leases_on(&chip).any(|it| claimed(it)) => UseKind::Leased(None),
            UseKind::Whole if matches!(self.mode, Mode::Claims { .. }) => UseKind::Joint,
            seat => seat,
        };
        Some((chip, seat))
    }

    fn seats(&self, listed: &[(DeviceId, ContainerRef)]) -> BTreeMap<DeviceId, Vec<(ContainerRef, UseKind)>> {
        let (mut by_id, mut by_claim) = (BTreeMap::new(), BTreeMap::new());
        for lease in self.books.leases.values() {
            match &lease.owner {
                Owner::Pod { name, ids, .. } => {
                    by_id.extend(ids.iter().map(|id| (id, (name, lease))))
                }
                Owner::Claim { namespace, name, .. } => {
                    _ = by_claim.insert((namespace, name), lease)
                }
            }
        }
        let mut seats = BTreeMap::<_, Vec<_>>::new();
        let mut seat = |holder: &ContainerRef, places: Places| {
            for (chip, seat) in places {
                seats.entry(chip).or_default().push((holder.clone(), seat));
            }
        };
        for (id, holder) in listed {
            match by_id.get(id).filter(|(pod, _)| **pod == holder.pod_name()) {
                Some((_, lease)) => seat(holder, places(lease)),
                None => seat(holder, Vec::from_iter(self.resolve(id.clone(), holder))),
            }
        }
        for (claim, holder) in &self.claimants {
            let lease = by_claim.get(&(&holder.namespace, claim));
            seat(holder, lease.map(|lease| places(lease)).unwrap_or_default());
        }
        seats
    }

    /// One that has cores and no lease, as from the vendor's plugin. It may be on any chip.
    fn unplaced_pod(&self, listed: &[(DeviceId, ContainerRef)]) -> Option<PodName> {
        let leased = |id| {
            let mut owners = self.books.leases.values().map(|lease| &lease.owner);
            owners.any(|owner| matches!(owner, Owner::Pod { ids, .. } if ids.contains(id)))
        };
        let cores = |id: &DeviceId| id.0.starts_with("npu-core-");
        listed.iter().find(|(id, _)| cores(id) && !leased(id)).map(|(_, it)| it.pod_name())
    }

    pub(super) fn attribute(
        &mut self,
        listed: Result<Vec<(DeviceId, ContainerRef)>, String>,
        now: Moment,
    ) {
        self.no_attribution = listed.as_ref().err().cloned();
        listed.iter().for_each(|listed| self.end_deleted(listed));
        self.unplaced = listed.as_ref().ok().and_then(|listed| self.unplaced_pod(listed));
        let mut seats = listed.ok().map(|listed| self.seats(&listed));
        for (id, chip) in &mut self.chips {
            let seats = seats.as_mut().map(|seats| seats.remove(id).unwrap_or_default());
            chip.occupancy.held_by(seats, now);
        }
    }

    pub(super) fn tenancy(&self, chip: &Chip) -> UsageContext {
        let shares = matches!(self.mode.of(&chip.device), Mode::Shares(_) | Mode::SoftShares);
        let leased = self.leases_on(&chip.device.id).count();
        UsageContext {
            divided: shares || !chip.partitions.listed.is_empty(),
            unlisted: leased > chip.occupancy.holders().len() || self.unplaced.is_some(),
            stranded: self.held_in_another_mode(chip),
        }
    }

    /// Who has a chip in a way that the present mode's ids would not keep others off it.
    fn held_in_another_mode(&self, chip: &Chip) -> Option<String> {
        let leased = self.leases_on(&chip.device.id).find(|it| !self.mode.serves(&it.owner));
        let hidden = |seat: &UseKind| match self.mode.of(&chip.device) {
            Mode::Chips => matches!(seat, UseKind::Share(_)),
            Mode::Shares(_) | Mode::SoftShares => *seat == UseKind::Whole,
            Mode::Cores | Mode::Claims { .. } => matches!(seat, UseKind::Whole | UseKind::Share(_)),
            Mode::Observed => false,
        };
        let listed = || chip.occupancy.seats().iter().find(|(_, seat)| hidden(seat));
        (leased.map(|lease| lease.owner.to_string()))
            .or_else(|| listed().map(|(holder, _)| format!("pod {holder}")))
    }
}
