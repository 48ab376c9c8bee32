//! Allocate under Volcano: which pod kubelet is admitting, and which chips that pod gets.
//!
//! Volcano names a pod's chips in an annotation, while kubelet picks ids of its own and does not say
//! for which pod. So the agent works out the pod, and maps kubelet's ids to Volcano's chips. Anybody
//! who can create a pod can write the annotation, so it is checked.

use std::collections::{BTreeMap, BTreeSet};

use npu_agent_allocation::placement;
use npu_agent_model::{
    ChipView, IdMapping, KubeletId, Mode, Owner, PREDICATE_TIME, Pod, PodListing, PodName, Pods,
    Snapshot, Unit,
};
use npu_hal::{Device, DeviceId};

use crate::id_list::split;
use crate::pod_annotations::REAL;
use crate::pod_error::PodError;
use crate::product::is_950;

/// The message of a failed admission. ClusterD recognises it by its first four words.
pub fn refusal(why: &str) -> String {
    format!("not get valid pod: {why}")
}

/// What is known about the node while kubelet allocates one resource.
pub struct Admission<'a> {
    pub snapshot: &'a Snapshot,
    pub resource: &'a str,
    /// Must have just been read from kubelet.
    pub listing: &'a PodListing,
    pub pods: &'a Pods,
}

/// The pod that kubelet is admitting could not be identified.
#[derive(Debug, PartialEq)]
pub struct Unsure {
    pub why: String,
    /// Reading these pods from the API server may identify it.
    pub ask_about: Vec<PodName>,
}

impl<'a> Admission<'a> {
    fn chips(&self) -> impl Iterator<Item = &'a ChipView> + use<'a> {
        self.snapshot.chips_of(self.resource)
    }

    /// The ids that the agent has mapped for the pod, each with its chip.
    fn mapped_ids(&self, pod: &Pod) -> BTreeMap<&'a KubeletId, &'a DeviceId> {
        let own = self.snapshot.id_mappings.iter().filter(|(_, mapping)| mapping.uid == pod.uid);
        own.map(|(id, mapping)| (id, &mapping.chip)).collect()
    }

    fn leased_ids(&self, pod: &Pod) -> Option<&'a BTreeSet<KubeletId>> {
        match &self.snapshot.leases.get(&pod.uid)?.owner {
            Owner::Pod { ids, .. } => Some(ids),
            Owner::Claim { .. } => None,
        }
    }

    /// How many ids the agent has allocated to the pod.
    fn allocated_count(&self, pod: &Pod) -> usize {
        match self.leased_ids(pod) {
            Some(ids) => ids.len(),
            None => self.mapped_ids(pod).len(),
        }
    }

    /// The ids that kubelet lists under a pod's name, each with its container.
    fn listed(&self, name: &PodName) -> &'a [(KubeletId, String)] {
        self.listing.get(name).map_or(&[], Vec::as_slice)
    }

    /// The whole-chip ids that kubelet lists for the pod, each with the chip that it is named after.
    fn listed_chips(&self, pod: &Pod) -> BTreeMap<&'a KubeletId, &'a DeviceId> {
        let mut listed = BTreeMap::new();
        for (id, _) in self.listed(&pod.name) {
            if let Some(chip) = self.chips().find(|chip| id.is_named_after(&chip.device.id)) {
                listed.insert(id, &chip.device.id);
            }
        }
        listed
    }

    /// Whether one of the pod's containers is still waiting for its ids.
    fn lacks_chips(&self, pod: &Pod) -> bool {
        let requests = || pod.requests_for(self.resource);
        if requests().any(|request| request.listed) {
            let listed = self.listed(&pod.name);
            let has_ids = |wanted: &str| listed.iter().any(|(_, container)| container == wanted);
            requests().any(|request| request.listed && !has_ids(&request.container))
        } else {
            // Kubelet does not list what init containers hold, so go by the agent's own records.
            !pod.started && requests().any(|request| request.count > self.allocated_count(pod))
        }
    }

    /// The pod for which kubelet is asking for `size` ids.
    ///
    /// `refused` says that a pod has already failed admission. `confirmed` says that the pod of that
    /// name has just been read from the API server.
    pub fn caller(
        &self,
        size: usize,
        refused: impl Fn(&Pod) -> bool,
        confirmed: impl Fn(&PodName) -> bool,
    ) -> Result<&'a Pod, Unsure> {
        let is_waiting = |pod: &Pod| {
            !pod.finished
                && !refused(pod)
                && self.lacks_chips(pod)
                && pod.requests_for(self.resource).any(|request| request.count == size)
        };
        // The watch can lag, and still show an earlier pod that had the same name.
        let may_be_stale = |pod: &Pod| {
            let has_one_request = pod.requests_for(self.resource).count() == 1;
            let allocated = has_one_request && self.allocated_count(pod) > 0;
            (pod.started || pod.deleting || allocated) && !confirmed(&pod.name)
        };
        let known = self.listing.keys().filter_map(|name| self.pods.get(name)).map(|pod| &**pod);
        let (stale, candidates): (Vec<_>, Vec<_>) =
            known.filter(|pod| is_waiting(pod)).partition(|pod| may_be_stale(pod));
        let why = match candidates[..] {
            [pod] => return Ok(pod),
            [] => "the pod that kubelet is admitting has not been seen".to_owned(),
            _ => format!("{} pods could be the one that kubelet is admitting", candidates.len()),
        };
        let could_be_new = |name: &&PodName| {
            self.pods.get(*name).is_none_or(|pod| pod.finished || pod.deleting || refused(pod))
        };
        let waiting = stale.iter().chain(&candidates).map(|pod| &pod.name);
        let unseen = self.listing.keys().filter(could_be_new);
        Err(Unsure { why, ask_about: waiting.chain(unseen).cloned().collect() })
    }

    /// The chips that Volcano's annotation names, if the pod has that annotation.
    pub(crate) fn annotated_chips(&self, pod: &Pod) -> Result<Option<Vec<&'a ChipView>>, PodError> {
        let list = match pod.annotations.get(self.resource) {
            Some(list) if !list.trim().is_empty() => list,
            _ => return Ok(None),
        };
        let mut chips = Vec::<&ChipView>::new();
        for name in split(list) {
            let Some(chip) = self.chips().find(|chip| is_annotated_as(&chip.device, name)) else {
                return Err(PodError::UnknownChip(name.to_owned()));
            };
            if chips.iter().any(|other| other.device.id == chip.device.id) {
                return Err(PodError::RepeatedChip(chip.device.id.clone()));
            }
            chips.push(chip);
        }
        Ok(Some(chips))
    }

    /// The chips that Volcano has assigned to the pod. An invalid annotation assigns none.
    fn assigned_by_volcano(&self, pod: &Pod) -> Vec<&'a DeviceId> {
        let chips = self.annotated_chips(pod).ok().flatten().unwrap_or_default();
        chips.into_iter().map(|chip| &chip.device.id).collect()
    }

    /// Each id that a pod holds, with its chip. `None` until the pod has all that it asked for.
    pub fn holdings(&self, pod: &Pod) -> Option<BTreeMap<&'a KubeletId, &'a DeviceId>> {
        if !self.listing.contains_key(&pod.name) || self.lacks_chips(pod) {
            return None;
        }
        let mut held = self.listed_chips(pod);
        held.extend(self.mapped_ids(pod));
        held.extend(self.partial_ids(pod));
        Some(held)
    }

    /// The pod's ids that stand for less than a chip each, with their chips.
    fn partial_ids(&self, pod: &Pod) -> BTreeMap<&'a KubeletId, &'a DeviceId> {
        let is_partial = |unit: &Unit| {
            unit.partition.is_some()
                || matches!(self.snapshot.mode, Mode::Shares(_))
                || unit.lease.is_some_and(|lease| lease.key == pod.uid)
        };
        let units = self.snapshot.units(self.resource).filter(is_partial);
        let chips: BTreeMap<_, _> = units.map(|unit| (unit.id, &unit.chip.device.id)).collect();
        let listed = self.listed(&pod.name).iter().map(|(id, _)| id);
        let leased = self.leased_ids(pod).into_iter().flatten();
        listed.chain(leased).filter_map(|id| Some((id, *chips.get(id)?))).collect()
    }

    /// Whether the vendor's plugin gave the pod other chips than its ids are named after, and the
    /// agent has no mapping for that yet.
    pub fn unadopted(&self, pod: &Pod) -> bool {
        let Some(real) = pod.annotations.get(REAL) else { return false };
        let real: BTreeSet<_> = split(real).collect();
        let listed: BTreeSet<_> = self.listed_chips(pod).into_keys().map(|id| &*id.0).collect();
        real != listed
            && pod.annotations.contains_key(PREDICATE_TIME)
            && self.allocated_count(pod) == 0
    }

    /// Rebuilds the mappings of the pods that the vendor's plugin admitted. That plugin keeps its
    /// own only in memory.
    pub fn adoptions(&self) -> Vec<(KubeletId, IdMapping)> {
        let stored = &self.snapshot.id_mappings;
        let mut adopted = Vec::<(KubeletId, IdMapping)>::new();
        for pod in self.pods.values() {
            if !pod.started || pod.finished || !self.mapped_ids(pod).is_empty() {
                continue;
            }
            let ids: Vec<_> = self.listed_chips(pod).into_keys().collect();
            // Such an id belongs to a newer pod of the same name, which the watch has yet to show.
            if ids.iter().any(|id| stored.get(*id).is_some_and(|mapping| mapping.pod == pod.name)) {
                continue;
            }
            let chips = match pod.annotations.get(REAL) {
                Some(list) => {
                    let all = self.chips().map(|chip| &chip.device.id);
                    all.filter(|chip| split(list).any(|name| name == chip.0)).collect()
                }
                None => self.assigned_by_volcano(pod),
            };
            let live = stored.values().filter(|mapping| self.pod_is_present(mapping));
            let mut taken = live.chain(adopted.iter().map(|(_, mapping)| mapping));
            if chips.len() == ids.len() && !taken.any(|mapping| chips.contains(&&mapping.chip)) {
                adopted.extend(pair(pod, &ids, &chips));
            }
        }
        adopted
    }

    /// Whether the pod for which a mapping was made is still on the node.
    fn pod_is_present(&self, mapping: &IdMapping) -> bool {
        self.listing.contains_key(&mapping.pod)
            && self.pods.get(&mapping.pod).is_none_or(|pod| pod.uid == mapping.uid && !pod.finished)
    }

    /// Whether the pod that kubelet lists under this name has finished. The watch may lag, so it is
    /// not believed if the agent has given ids to another pod of that name.
    fn has_finished(&self, name: &PodName) -> bool {
        let is_only_owner = |pod: &Pod| {
            let mut owners = self.snapshot.recorded_ids().filter(|id| id.pod == name);
            owners.all(|id| id.uid == pod.uid)
        };
        self.pods.get(name).is_some_and(|pod| pod.finished && is_only_owner(pod))
    }

    /// The chips that pods other than `caller` hold, each with its pod.
    fn chips_of_others(&self, caller: &Pod) -> BTreeMap<DeviceId, PodName> {
        let mut mappings = BTreeMap::new();
        for (id, mapping) in self.snapshot.id_mappings.iter() {
            // Kubelet may still run a pod whose name the API server has given to a new one.
            let still_listed = !self.has_finished(&mapping.pod)
                && self.listed(&mapping.pod).iter().any(|(listed, _)| listed == id);
            if still_listed || self.pod_is_present(mapping) {
                mappings.insert(id.clone(), mapping.clone());
            }
        }
        mappings.extend(self.adoptions());

        let mut holders = BTreeMap::new();
        for (id, name) in self.ids_of_others(caller) {
            if mappings.get(id).is_none_or(|mapping| mapping.pod != *name) {
                holders.insert(id.namesake(), name.clone());
            }
        }
        for mapping in mappings.into_values() {
            if mapping.pod != caller.name {
                holders.insert(mapping.chip, mapping.pod);
            }
        }
        holders
    }

    /// Each id that kubelet lists for an unfinished pod other than `caller`.
    fn ids_of_others(&self, caller: &Pod) -> impl Iterator<Item = (&KubeletId, &PodName)> {
        let others = self
            .listing
            .iter()
            .filter(|(name, _)| **name != caller.name && !self.has_finished(name));
        others.flat_map(|(name, held)| held.iter().map(move |(id, _)| (id, name)))
    }

    /// `available` without the ids that other pods hold. Kubelet can offer an id twice: when a pod
    /// ends during an Allocate call, kubelet forgets that it has reserved that call's ids.
    pub fn truly_available(
        &self,
        pod: &Pod,
        available: &BTreeSet<KubeletId>,
    ) -> BTreeSet<KubeletId> {
        let taken = BTreeMap::from_iter(self.ids_of_others(pod));
        available.iter().filter(|id| !taken.contains_key(id)).cloned().collect()
    }

    /// Fails if another pod holds one of `ids`. If two pods shared an id, the agent would lose track
    /// of a chip, and a restarted kubelet would end one of their jobs. A refusal also makes kubelet
    /// count its ids again.
    pub fn unshared(&self, pod: &Pod, ids: &BTreeSet<KubeletId>) -> Result<(), PodError> {
        let taken = BTreeMap::from_iter(self.ids_of_others(pod));
        for id in ids {
            if let Some(&holder) = taken.get(id) {
                return Err(PodError::IdHeld { id: id.clone(), holder: holder.clone() });
            }
        }
        Ok(())
    }

    /// The chips that the pod may be given, and does not have yet.
    fn candidate_chips(&self, pod: &Pod) -> Result<Vec<&'a ChipView>, PodError> {
        let holders = self.chips_of_others(pod);
        let mut chips = match self.annotated_chips(pod)? {
            Some(annotated) => {
                self.check_annotated(pod, &annotated, &holders)?;
                annotated
            }
            None => self.unassigned_chips(&holders),
        };
        let own = self.mapped_ids(pod);
        chips.retain(|chip| !own.values().any(|id| **id == chip.device.id));
        Ok(chips)
    }

    fn check_annotated(
        &self,
        pod: &Pod,
        annotated: &[&ChipView],
        holders: &BTreeMap<DeviceId, PodName>,
    ) -> Result<(), PodError> {
        let counts = pod.requests_for(self.resource).map(|request| request.count);
        let requested = counts.fold(0, usize::saturating_add);
        if annotated.len() > requested {
            return Err(PodError::TooManyChips { named: annotated.len(), requested });
        }
        for chip in annotated {
            let id = &chip.device.id;
            if let Some(holder) = holders.get(id) {
                return Err(PodError::ChipHeld { chip: id.clone(), holder: holder.clone() });
            }
            if let Some(why) = chip.unfit() {
                return Err(PodError::ChipUnfit(why));
            }
            if chip.is_split() {
                return Err(PodError::ChipSplit(id.clone()));
            }
        }
        Ok(())
    }

    /// The chips for a pod of another scheduler. It must not take those that Volcano has assigned to
    /// pods that have yet to start.
    fn unassigned_chips(&self, holders: &BTreeMap<DeviceId, PodName>) -> Vec<&'a ChipView> {
        let unstarted = self.pods.values().filter(|pod| !pod.finished && !pod.started);
        let assigned: Vec<_> = unstarted.flat_map(|pod| self.assigned_by_volcano(pod)).collect();
        let is_free = |chip: &&ChipView| {
            chip.offered()
                && !chip.is_split()
                && !holders.contains_key(&chip.device.id)
                && !assigned.contains(&&chip.device.id)
        };
        self.chips().filter(is_free).collect()
    }

    /// Picks a chip for each of `new_ids`, which the pod does not have yet, and `extra` chips more.
    fn pick_chips(
        &self,
        pod: &Pod,
        new_ids: &[&KubeletId],
        extra: usize,
    ) -> Result<Vec<DeviceId>, PodError> {
        let candidates = self.candidate_chips(pod)?;
        let mut namesakes = candidates.clone();
        namesakes.retain(|chip| new_ids.iter().any(|id| id.is_named_after(&chip.device.id)));
        let wanted = new_ids.len() + extra;
        let picked = placement::choose_fit(&candidates, &namesakes, wanted);
        match wanted - picked.len() {
            0 => Ok(picked),
            missing => Err(PodError::TooFewChips { missing }),
        }
    }

    /// The answer to GetPreferredAllocation: the ids that would need the least remapping.
    pub fn advise(
        &self,
        pod: &Pod,
        available: &BTreeSet<KubeletId>,
        required: &BTreeSet<KubeletId>,
        size: usize,
    ) -> Vec<KubeletId> {
        let own = self.mapped_ids(pod);
        let available = self.truly_available(pod, available);
        let new_ids: Vec<_> = required.iter().filter(|id| !own.contains_key(id)).collect();
        let extra = size.saturating_sub(required.len());
        let picked = self.pick_chips(pod, &new_ids, extra).unwrap_or_default();
        let id_for = |chip: &DeviceId| {
            let own_id = KubeletId::named_after(chip);
            match self.snapshot.chip(chip) {
                Some(view) if !available.contains(&own_id) => view.kubelet_id.clone(),
                _ => own_id,
            }
        };
        let others = picked.iter().map(id_for).filter(|id| !required.contains(id));
        required.iter().cloned().chain(others).take(size).collect()
    }

    /// Maps each of `ids` to a chip. An id that one of the pod's init containers had keeps its chip.
    pub fn assign(
        &self,
        pod: &Pod,
        ids: &BTreeSet<KubeletId>,
    ) -> Result<Vec<(KubeletId, IdMapping)>, PodError> {
        let own = self.mapped_ids(pod);
        let (reused_ids, new_ids): (Vec<_>, Vec<_>) =
            ids.iter().partition(|id| own.contains_key(id));
        let picked = self.pick_chips(pod, &new_ids, 0)?;
        self.unshared(pod, ids)?;
        let kept = reused_ids.into_iter().map(|id| map_id(pod, id, own[id]));
        Ok(kept.chain(pair(pod, &new_ids, &Vec::from_iter(&picked))).collect())
    }
}

/// Volcano names a 950 by its logical id, and any other chip by the chip's own id.
fn is_annotated_as(device: &Device, name: &str) -> bool {
    if is_950(device) {
        device.logical.is_some_and(|id| name.eq_ignore_ascii_case(&format!("npu-{id}")))
    } else {
        name.eq_ignore_ascii_case(&device.id.0)
    }
}

fn map_id(pod: &Pod, id: &KubeletId, chip: &DeviceId) -> (KubeletId, IdMapping) {
    (id.clone(), IdMapping { chip: chip.clone(), pod: pod.name.clone(), uid: pod.uid.clone() })
}

/// Maps each id to the chip that it is named after if that is in `chips`, or else to a spare one.
fn pair(pod: &Pod, ids: &[&KubeletId], chips: &[&DeviceId]) -> Vec<(KubeletId, IdMapping)> {
    let mut spare = chips.iter().filter(|chip| !ids.iter().any(|id| id.is_named_after(chip)));
    let mut mappings = Vec::new();
    for id in ids {
        let namesake = chips.iter().find(|chip| id.is_named_after(chip));
        if let Some(chip) = namesake.or_else(|| spare.next()) {
            mappings.push(map_id(pod, id, chip));
        }
    }
    mappings
}
