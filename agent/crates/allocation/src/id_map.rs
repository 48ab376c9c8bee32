//! Which chip each of kubelet's ids stands for. They differ where a scheduler chose one chip and
//! kubelet another id.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use npu_hal::DeviceId;
use serde::{Deserialize, Serialize};

use super::{ChipView, ContainerRef, PodName};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdMapping {
    pub chip: DeviceId,
    pub pod: PodName,
    pub uid: String,
}

/// By kubelet's id. No chip is in it twice.
pub type IdMappings = Arc<BTreeMap<DeviceId, IdMapping>>;

/// A grant ends only when its id, its chip or its pod's name is used again. A pod's absence from
/// a listing ends nothing: after a reboot kubelet lists late, and replays old answers unasked.
#[derive(Default)]
pub struct DeviceIdMap {
    pub grants: IdMappings,
    /// The pods that kubelet last listed, once it has.
    pub listed: Option<BTreeSet<PodName>>,
}

impl DeviceIdMap {
    pub fn record(&mut self, id: DeviceId, grant: Option<IdMapping>) {
        let chip = grant.as_ref().map_or(&id, |grant| &grant.chip);
        let replaced = |old: &IdMapping| {
            grant.as_ref().is_some_and(|new| new.pod == old.pod && new.uid != old.uid)
        };
        let grants = Arc::make_mut(&mut self.id_mappings);
        grants.retain(|known, old| *known != id && old.chip != *chip && !replaced(old));
        if let Some(grant) = grant {
            self.listed.iter_mut().for_each(|listed| _ = listed.insert(grant.pod.clone()));
            grants.insert(id, grant);
        }
    }

    pub fn chip(&self, id: DeviceId, holder: &ContainerRef) -> DeviceId {
        self.id_mappings
            .get(&id)
            .filter(|grant| grant.pod == holder.pod_name())
            .map_or(id, |grant| grant.chip.clone())
    }

    /// Gives each chip the id under which kubelet must see its health. Every id is used once.
    pub fn assign_ids(&self, chips: &mut [ChipView]) {
        let live =
            |grant: &IdMapping| self.listed.as_ref().is_none_or(|listed| listed.contains(&grant.pod));
        let known = |id: &DeviceId| chips.iter().any(|chip| chip.device.id == *id);
        let moved = self.id_mappings.iter().filter(|(id, grant)| {
            **id != grant.chip && live(grant) && known(id) && known(&grant.chip)
        });
        let moved: BTreeMap<_, _> = moved.map(|(id, grant)| (&grant.chip, id)).collect();
        let taken: BTreeSet<_> = moved.values().copied().collect();
        let mut spare = moved.keys().copied().filter(|id| !taken.contains(id));
        for chip in chips.iter_mut().filter(|_| !moved.is_empty()) {
            let own = &chip.device.id;
            let other = moved
                .get(own)
                .copied()
                .or_else(|| taken.contains(own).then(|| spare.next()).flatten());
            chip.kubelet_id = other.unwrap_or(own).clone();
        }
    }
}
