//! Who is asking for chips under Volcano, and which they get. Annotations are checked, not trusted.

use std::collections::{BTreeMap, BTreeSet};

use npu_hal::DeviceId;

use super::pod_annotations::REAL;
use super::{A950, split};
use npu_agent_model::{ChipView, IdMapping, Mode, Owner, PodName, Snapshot, placement};
use npu_agent_model::excerpt;
use npu_agent_model::{PodListing, PREDICATE_TIME, Pod, Pods};

/// ClusterD knows a failed admission by its first four words.
pub fn refusal(why: &str) -> String {
    format!("not get valid pod: {why}")
}

pub struct Admission<'a> {
    pub snapshot: &'a Snapshot,
    pub resource: &'a str,
    /// Fresh from kubelet.
    pub listing: &'a PodListing,
    pub pods: &'a Pods,
}

#[derive(Debug, PartialEq)]
pub struct Unsure {
    pub why: String,
    /// The pods that the API server could settle it for.
    pub ask_about: Vec<PodName>,
}

impl<'a> Admission<'a> {
    fn chips(&self) -> impl Iterator<Item = &'a ChipView> + use<'a> {
        self.snapshot.chips_of(self.resource)
    }

    fn granted(&self, pod: &Pod) -> BTreeMap<&'a DeviceId, &'a DeviceId> {
        let own = self.snapshot.id_mappings.iter().filter(|(_, grant)| grant.uid == pod.uid);
        own.map(|(id, grant)| (id, &grant.chip)).collect()
    }

    /// How many ids we have given the pod.
    fn served(&self, pod: &Pod) -> usize {
        match self.snapshot.leases.get(&pod.uid).map(|lease| &lease.owner) {
            Some(Owner::Pod { ids, .. }) => ids.len(),
            _ => self.granted(pod).len(),
        }
    }

    fn listed(&self, pod: &Pod) -> BTreeSet<&'a DeviceId> {
        let held = self.listing.get(&pod.name).into_iter().flatten().map(|(id, _)| id);
        held.filter(|id| self.chips().any(|chip| chip.device.id == **id)).collect()
    }

    fn lacks_chips(&self, pod: &Pod) -> bool {
        let held = self.listing.get(&pod.name).map_or(&[][..], Vec::as_slice);
        let mut lasting = pod.requests_for(self.resource).filter(|ask| ask.listed).peekable();
        // Kubelet does not list what init containers hold.
        match lasting.peek() {
            Some(_) => {
                lasting.any(|ask| !held.iter().any(|(_, container)| *container == ask.container))
            }
            None => {
                !pod.started && pod.requests_for(self.resource).any(|ask| ask.count > self.served(pod))
            }
        }
    }

    /// `confirmed` says that the API server has just been asked about a name.
    pub fn caller(
        &self,
        size: usize,
        refused: impl Fn(&Pod) -> bool,
        confirmed: impl Fn(&PodName) -> bool,
    ) -> Result<&'a Pod, Unsure> {
        let known = self.listing.keys().filter_map(|name| self.pods.get(name)).map(|pod| &**pod);
        let asking = |pod: &&Pod| pod.requests_for(self.resource).any(|ask| ask.count == size);
        let waiting = known.filter(|pod| !pod.finished && !refused(pod) && self.lacks_chips(pod));
        let waiting: Vec<_> = waiting.filter(asking).collect();
        // What we know under that name may be a pod that has since been replaced.
        let stale = |pod: &Pod| {
            let served = pod.requests_for(self.resource).count() == 1 && self.served(pod) > 0;
            (pod.started || pod.deleting || served) && !confirmed(&pod.name)
        };
        let (doubted, sure): (Vec<_>, Vec<_>) = waiting.into_iter().partition(|pod| stale(pod));
        let why = match sure[..] {
            [pod] => return Ok(pod),
            [] => "the pod that kubelet is admitting has not been seen".to_owned(),
            _ => format!("{} pods could be the one that kubelet is admitting", sure.len()),
        };
        let could_be_new = |name: &&PodName| {
            self.pods.get(*name).is_none_or(|pod| pod.finished || pod.deleting || refused(pod))
        };
        let unknown = self.listing.keys().filter(could_be_new);
        let ask_about =
            (doubted.iter().chain(&sure).map(|pod| &pod.name)).chain(unknown).cloned().collect();
        Err(Unsure { why, ask_about })
    }

    /// The chips that the pod's annotation names, if it has one. On a 950 it uses logical ids.
    pub(super) fn chosen(&self, pod: &Pod) -> Result<Option<Vec<&'a ChipView>>, String> {
        let Some(list) = pod.annotations.get(self.resource).filter(|list| !list.trim().is_empty())
        else {
            return Ok(None);
        };
        let mut chosen = Vec::<&ChipView>::new();
        for name in split(list) {
            let named = |chip: &&ChipView| match chip.device.identity.family == A950 {
                true => chip
                    .device
                    .logical
                    .is_some_and(|id| name.eq_ignore_ascii_case(&format!("npu-{id}"))),
                false => name.eq_ignore_ascii_case(&chip.device.id.0),
            };
            let chip = self.chips().find(named).ok_or_else(|| {
                format!("its annotation names {:?}, which this node does not have", excerpt(name))
            })?;
            if chosen.iter().any(|other| other.device.id == chip.device.id) {
                return Err(format!("its annotation names {} twice", chip.device.id));
            }
            chosen.push(chip);
        }
        Ok(Some(chosen))
    }

    /// Each id that a pod holds, with its chip, once the pod has all that it asked for.
    pub fn holdings(&self, pod: &Pod) -> Option<BTreeMap<&'a DeviceId, &'a DeviceId>> {
        let mut held: BTreeMap<_, _> = self.listed(pod).into_iter().map(|id| (id, id)).collect();
        held.extend(self.granted(pod));
        held.extend(self.portions(pod));
        (self.listing.contains_key(&pod.name) && !self.lacks_chips(pod)).then_some(held)
    }

    /// The ids that a pod holds for less than a chip each, with their chips.
    fn portions(&self, pod: &Pod) -> BTreeMap<&'a DeviceId, &'a DeviceId> {
        let snapshot = self.snapshot;
        let units = snapshot.units(self.resource).filter(|unit| match snapshot.mode {
            _ if unit.partition.is_some() => true,
            Mode::Shares(_) => true,
            _ => unit.lease.is_some_and(|lease| lease.key == pod.uid),
        });
        let chips: BTreeMap<_, _> = units.map(|unit| (unit.id, &unit.chip.device.id)).collect();
        let leased = match snapshot.leases.get(&pod.uid).map(|lease| &lease.owner) {
            Some(Owner::Pod { ids, .. }) => Some(ids),
            _ => None,
        };
        let listed = self.listing.get(&pod.name).into_iter().flatten().map(|(id, _)| id);
        let ids = listed.chain(leased.into_iter().flatten());
        ids.filter_map(|id| Some((id, *chips.get(id)?))).collect()
    }

    /// Whether the vendor's plugin gave a pod other chips than its ids, and we have no record of that.
    pub fn unadopted(&self, pod: &Pod) -> bool {
        let named = |list: &String| {
            split(list).map(|name| DeviceId(name.to_owned())).collect::<BTreeSet<_>>()
        };
        let differs =
            pod.annotations.get(REAL).is_some_and(|list| !named(list).iter().eq(self.listed(pod)));
        differs && pod.annotations.contains_key(PREDICATE_TIME) && self.served(pod) == 0
    }

    /// The records that the vendor's plugin kept only in memory, rebuilt for the pods that it admitted.
    pub fn adoptions(&self) -> Vec<(DeviceId, IdMapping)> {
        let mut adopted = Vec::<(DeviceId, IdMapping)>::new();
        let running = self
            .pods
            .values()
            .filter(|pod| pod.started && !pod.finished && self.granted(pod).is_empty());
        for pod in running {
            let ids = self.listed(pod);
            // Then the ids are a successor's, and the watch has yet to show it.
            if ids
                .iter()
                .any(|id| self.snapshot.id_mappings.get(id).is_some_and(|it| it.pod == pod.name))
            {
                continue;
            }
            let named: Vec<_> = match pod.annotations.get(REAL) {
                Some(list) => self
                    .chips()
                    .filter(|chip| split(list).any(|name| name == chip.device.id.0))
                    .collect(),
                None => self.chosen(pod).ok().flatten().unwrap_or_default(),
            };
            let named: Vec<_> = named.into_iter().map(|chip| &chip.device.id).collect();
            let grants = || {
                self.snapshot
                    .id_mappings
                    .values()
                    .filter(|it| self.holds(it))
                    .chain(adopted.iter().map(|(_, it)| it))
            };
            if named.len() == ids.len() && !grants().any(|grant| named.contains(&&grant.chip)) {
                adopted.extend(pair(pod, ids.into_iter().collect(), named));
            }
        }
        adopted
    }

    /// Whether a grant's pod is still there.
    fn holds(&self, grant: &IdMapping) -> bool {
        self.listing.contains_key(&grant.pod)
            && self.pods.get(&grant.pod).is_none_or(|pod| pod.uid == grant.uid && !pod.finished)
    }

    /// Who holds each chip, leaving `caller` out.
    fn busy(&self, caller: &Pod) -> BTreeMap<DeviceId, PodName> {
        // Kubelet's word counts too: it may still run a pod whose name the API server has reused.
        let listed_as = |id: &DeviceId, grant: &IdMapping| {
            let finished = self.pods.get(&grant.pod).is_some_and(|pod| pod.finished);
            !finished
                && self
                    .listing
                    .get(&grant.pod)
                    .is_some_and(|held| held.iter().any(|(it, _)| it == id))
        };
        let live = self
            .snapshot
            .id_mappings
            .iter()
            .filter(|(id, grant)| self.holds(grant) || listed_as(id, grant));
        let mut grants: BTreeMap<_, _> =
            live.map(|(id, grant)| (id.clone(), grant.clone())).collect();
        grants.extend(self.adoptions());
        let as_listed = self
            .listed_for_others(caller)
            .filter(|(id, name)| grants.get(id).is_none_or(|grant| grant.pod != **name));
        let as_granted = grants.values().map(|grant| (&grant.chip, &grant.pod));
        as_listed
            .chain(as_granted.filter(|(_, pod)| **pod != caller.name))
            .map(|(chip, pod)| (chip.clone(), pod.clone()))
            .collect()
    }

    /// Each id that kubelet lists for an unfinished pod other than `caller`.
    fn listed_for_others(&self, caller: &Pod) -> impl Iterator<Item = (&DeviceId, &PodName)> {
        let others = self.listing.iter().filter(|(name, _)| {
            **name != caller.name && self.pods.get(name).is_none_or(|pod| !pod.finished)
        });
        others.flat_map(|(name, held)| held.iter().map(move |(id, _)| (id, name)))
    }

    /// Kubelet can offer an id again: when a pod ends during an Allocate, it forgets that it has
    /// reserved that call's ids.
    pub fn truly_available(&self, pod: &Pod, available: &BTreeSet<DeviceId>) -> BTreeSet<DeviceId> {
        let taken = BTreeMap::from_iter(self.listed_for_others(pod));
        available.iter().filter(|id| !taken.contains_key(id)).cloned().collect()
    }

    /// With one id for two pods we would lose track of a chip, and a restarted kubelet would end
    /// a job. A refusal also makes kubelet count its ids afresh.
    pub fn unshared(&self, pod: &Pod, ids: &BTreeSet<DeviceId>) -> Result<(), String> {
        let taken = BTreeMap::from_iter(self.listed_for_others(pod));
        match ids.iter().find_map(|id| taken.get_key_value(id)) {
            Some((id, other)) => Err(format!("kubelet gave it the id {id}, which pod {other} has")),
            None => Ok(()),
        }
    }

    /// The chips that the pod may yet be given.
    fn on_offer(&self, pod: &Pod) -> Result<Vec<&'a ChipView>, String> {
        let (busy, own) = (self.busy(pod), self.granted(pod));
        let already = |chip: &&ChipView| own.values().any(|id| **id == chip.device.id);
        let Some(chosen) = self.chosen(pod)? else {
            // Another scheduler's pod must leave alone what Volcano has promised.
            let others = self.pods.values().filter(|other| !other.finished && !other.started);
            let promised: Vec<_> = others
                .flat_map(|other| self.chosen(other).ok().flatten().unwrap_or_default())
                .map(|it| &it.device.id)
                .collect();
            let free = |chip: &&ChipView| {
                chip.offered()
                    && !chip.is_split()
                    && !busy.contains_key(&chip.device.id)
                    && !promised.contains(&&chip.device.id)
            };
            return Ok(self.chips().filter(free).filter(|chip| !already(chip)).collect());
        };
        let asked = pod.requests_for(self.resource).map(|ask| ask.count).fold(0, usize::saturating_add);
        if chosen.len() > asked {
            return Err(format!(
                "its annotation names {} chips, and it asks for {asked}",
                chosen.len()
            ));
        }
        for chip in &chosen {
            if let Some(holder) = busy.get(&chip.device.id) {
                return Err(format!("{} is held by pod {holder}", chip.device.id));
            }
            chip.unfit().map_or(Ok(()), Err)?;
            if chip.is_split() {
                return Err(format!("{} has vNPUs", chip.device.id));
            }
        }
        Ok(chosen.into_iter().filter(|chip| !already(chip)).collect())
    }

    /// Picks chips for `ids`, which the pod does not have yet, and `more` besides.
    fn pick(&self, pod: &Pod, ids: &[&DeviceId], more: usize) -> Result<Vec<DeviceId>, String> {
        let offered = self.on_offer(pod)?;
        let same: Vec<_> =
            offered.iter().copied().filter(|chip| ids.contains(&&chip.device.id)).collect();
        let picked = placement::choose_fit(&offered, &same, ids.len() + more);
        match ids.len() + more - picked.len() {
            0 => Ok(picked),
            short => Err(format!("there are {short} too few chips that it may have")),
        }
    }

    /// The ids that would need no remapping, or the least.
    pub fn advise(
        &self,
        pod: &Pod,
        available: &BTreeSet<DeviceId>,
        required: &BTreeSet<DeviceId>,
        size: usize,
    ) -> Vec<DeviceId> {
        let (own, available) = (self.granted(pod), self.truly_available(pod, available));
        let new: Vec<_> = required.iter().filter(|id| !own.contains_key(id)).collect();
        let picked = self.pick(pod, &new, size.saturating_sub(required.len())).unwrap_or_default();
        let id_for = |chip: DeviceId| match self.snapshot.chip(&chip) {
            Some(view) if !available.contains(&chip) => view.kubelet_id.clone(),
            _ => chip,
        };
        let others = picked.into_iter().map(id_for).filter(|id| !required.contains(id));
        required.iter().cloned().chain(others).take(size).collect()
    }

    /// An id that an init container had before keeps its chip.
    pub fn assign(
        &self,
        pod: &Pod,
        ids: &BTreeSet<DeviceId>,
    ) -> Result<Vec<(DeviceId, IdMapping)>, String> {
        let own = self.granted(pod);
        let (reused, new): (Vec<_>, Vec<_>) = ids.iter().partition(|id| own.contains_key(id));
        let picked = self.pick(pod, &new, 0)?;
        self.unshared(pod, ids)?;
        let kept = reused.into_iter().map(|id| grant(pod, id, own[id]));
        Ok(kept.chain(pair(pod, new, picked.iter().collect())).collect())
    }
}

fn grant(pod: &Pod, id: &DeviceId, chip: &DeviceId) -> (DeviceId, IdMapping) {
    (id.clone(), IdMapping { chip: chip.clone(), pod: pod.name.clone(), uid: pod.uid.clone() })
}

/// An id stands for its own chip where it can.
fn pair(pod: &Pod, ids: Vec<&DeviceId>, chips: Vec<&DeviceId>) -> Vec<(DeviceId, IdMapping)> {
    let mut others = chips.iter().copied().filter(|chip| !ids.contains(chip));
    let paired = ids.iter().filter_map(|&id| {
        Some(grant(pod, id, if chips.contains(&id) { id } else { others.next()? }))
    });
    paired.collect()
}
