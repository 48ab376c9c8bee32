//! Works out what each id that kubelet lists stands for: a chip, a share of one or a vNPU.

use std::collections::BTreeMap;

use npu_agent_model::{ContainerRef, KubeletId, Lease, Mode, Owner, ShareId};
use npu_hal::DeviceId;

use crate::chip::Chips;
use crate::holders::{Use, UseKind};
use crate::id_map::DeviceIdMap;
use crate::lease_table::LeaseTable;

/// What an id's name says, whichever mode gave it out.
pub fn named_by(id: &KubeletId, chips: &Chips) -> Option<(DeviceId, UseKind)> {
    let namesake = id.namesake();
    if chips.contains_key(&namesake) {
        return Some((namesake, UseKind::Whole));
    }
    if let Some(share) = ShareId::parse(id).filter(|share| chips.contains_key(&share.chip)) {
        return Some((share.chip, UseKind::Share(share.number)));
    }
    chips.iter().find_map(|(chip_id, chip)| {
        let vnpu = chip.vnpus.iter().find(|vnpu| vnpu.id == namesake)?;
        Some((chip_id.clone(), UseKind::Partition(vnpu.number)))
    })
}

pub struct Attribution<'a> {
    pub mode: Mode,
    pub chips: &'a Chips,
    pub leases: &'a LeaseTable,
    pub id_map: &'a DeviceIdMap,
    /// Every container that uses a claim, with the claim's name.
    pub claimants: &'a [(String, ContainerRef)],
}

impl Attribution<'_> {
    /// Sorts kubelet's listing by chip.
    pub fn uses(&self, listed: &[(KubeletId, ContainerRef)]) -> BTreeMap<DeviceId, Vec<Use>> {
        let (mut pod_leases, mut claim_leases) = (BTreeMap::new(), BTreeMap::new());
        for lease in self.leases.all().values() {
            match &lease.owner {
                Owner::Pod { name, ids, .. } => {
                    pod_leases.extend(ids.iter().map(|id| (id, (name, lease))));
                }
                Owner::Claim { namespace, name, .. } => {
                    claim_leases.insert((namespace, name), lease);
                }
            }
        }
        let mut uses = BTreeMap::<_, Vec<_>>::new();
        let mut add = |container: &ContainerRef, found: Vec<(DeviceId, UseKind)>| {
            for (chip, kind) in found {
                uses.entry(chip).or_default().push((container.clone(), kind));
            }
        };
        for (id, container) in listed {
            match pod_leases.get(id) {
                Some((pod, lease)) if **pod == container.pod_name() => {
                    add(container, leased(lease))
                }
                _ => add(container, self.without_lease(id, container).into_iter().collect()),
            }
        }
        for (claim, container) in self.claimants {
            if let Some(lease) = claim_leases.get(&(&container.namespace, claim)) {
                add(container, leased(lease));
            }
        }
        uses
    }

    fn without_lease(
        &self,
        id: &KubeletId,
        container: &ContainerRef,
    ) -> Option<(DeviceId, UseKind)> {
        let (chip, kind) = named_by(&self.id_map.resolve(id, container), self.chips)?;
        let claimed =
            self.leases.on_chip(&chip).any(|lease| matches!(lease.owner, Owner::Claim { .. }));
        let kind = match kind {
            UseKind::Whole if claimed => UseKind::Leased(None),
            UseKind::Whole if matches!(self.mode, Mode::Claims { .. }) => UseKind::Joint,
            other => other,
        };
        Some((chip, kind))
    }
}

fn leased(lease: &Lease) -> Vec<(DeviceId, UseKind)> {
    let uses = lease.items.iter().map(|item| {
        let vnpu = item.partition().map(|(number, _)| number);
        (item.chip.clone(), UseKind::Leased(vnpu))
    });
    uses.collect()
}
