//! Which chip each of kubelet's ids stands for. Under Volcano, the scheduler chooses a pod's chips
//! and kubelet chooses its ids, and the two can differ.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use npu_agent_model::{ChipView, ContainerRef, IdMapping, IdMappings, KubeletId, PodName};
use npu_agent_state::allocation as stored;
use npu_hal::DeviceId;

/// A mapping ends only when its id, its chip or its pod's name is used again. It does not end when
/// kubelet stops listing the pod: after a reboot kubelet lists pods late, and restarts them with
/// their old devices without calling Allocate.
pub struct DeviceIdMap {
    mappings: IdMappings,
    /// The pods that kubelet last listed. `None` until it has.
    pub listed: Option<BTreeSet<PodName>>,
}

impl DeviceIdMap {
    pub fn restore(stored: &BTreeMap<String, stored::IdMapping>) -> Self {
        let mappings =
            stored.clone().into_iter().map(|(id, stored::IdMapping { chip, pod, uid })| {
                (KubeletId(id), IdMapping { chip, pod: pod.into(), uid })
            });
        Self { mappings: Arc::new(mappings.collect()), listed: None }
    }

    pub fn save(&self) -> BTreeMap<String, stored::IdMapping> {
        let saved = self.mappings.iter().map(|(id, mapping)| {
            let IdMapping { chip, pod, uid } = mapping.clone();
            (id.0.clone(), stored::IdMapping { chip, pod: pod.into(), uid })
        });
        saved.collect()
    }

    pub fn mappings(&self) -> &IdMappings {
        &self.mappings
    }

    /// Without a mapping, `id` stands for the chip that it is named after.
    pub fn record(&mut self, id: KubeletId, mapping: Option<IdMapping>) {
        let chip = mapping.as_ref().map_or_else(|| id.namesake(), |new| new.chip.clone());
        let pod_was_replaced = |old: &IdMapping| {
            mapping.as_ref().is_some_and(|new| new.pod == old.pod && new.uid != old.uid)
        };
        let mappings = Arc::make_mut(&mut self.mappings);
        mappings.retain(|old_id, old| *old_id != id && old.chip != chip && !pod_was_replaced(old));
        if let Some(mapping) = mapping {
            if let Some(listed) = &mut self.listed {
                listed.insert(mapping.pod.clone());
            }
            mappings.insert(id, mapping);
        }
    }

    /// The id that is named after what `container` really got for `id`.
    pub fn resolve(&self, id: &KubeletId, container: &ContainerRef) -> KubeletId {
        match self.mappings.get(id) {
            Some(mapping) if mapping.pod == container.pod_name() => {
                KubeletId::named_after(&mapping.chip)
            }
            _ => id.clone(),
        }
    }

    /// Gives each chip the id under which kubelet must see its health. Every id is used once.
    pub fn assign_ids(&self, chips: &mut [ChipView]) {
        let is_known = |id: &DeviceId| chips.iter().any(|chip| chip.device.id == *id);
        // The chips that running pods have under another chip's id.
        let mut moved = BTreeMap::new();
        for (id, mapping) in self.mappings.iter() {
            let running = self.listed.as_ref().is_none_or(|pods| pods.contains(&mapping.pod));
            let differs = !id.is_named_after(&mapping.chip);
            if running && differs && is_known(&id.namesake()) && is_known(&mapping.chip) {
                moved.insert(KubeletId::named_after(&mapping.chip), id);
            }
        }
        // A chip whose own id is taken gets the unused id of a chip that has moved.
        let taken: BTreeSet<_> = moved.values().copied().collect();
        let mut unused = moved.keys().filter(|id| !taken.contains(id));
        for chip in chips {
            let own = KubeletId::named_after(&chip.device.id);
            let other = match moved.get(&own) {
                Some(id) => Some(*id),
                None if taken.contains(&own) => unused.next(),
                None => None,
            };
            chip.kubelet_id = other.cloned().unwrap_or(own);
        }
    }
}
