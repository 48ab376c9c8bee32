//! Which chips the pod with each UID has.
//!
//! Kubelet's listing has names and no UIDs, and both it and the watch of pods lag. So an entry
//! counts for a UID only if the watch showed that UID as admitted before kubelet was asked. The
//! entry then belongs to that pod or to a later one of the same name. If it is a later one, the
//! UID no longer exists, and the API server refuses every request that gives it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use npu_agent_model::{
    IdMappings, Leases, Mode, Owner, PREDICATE_TIME, Pod, PodName, Pods, REAL_CHIPS, Spared,
};
use npu_hal::{Device, DeviceId};

use crate::spare::spared;

/// One answer of kubelet's, as allocation has understood it.
pub struct Listing<'a> {
    /// Every pod that kubelet lists, with or without chips.
    pub pods: &'a BTreeSet<PodName>,
    /// Each chip, with the pods that have it or a part of it.
    pub chips: Vec<(Arc<Device>, Vec<PodName>)>,
    pub leases: &'a Leases,
    pub id_mappings: &'a IdMappings,
    pub mode: Mode,
}

#[derive(Default)]
pub struct PodChips {
    pub chips: BTreeSet<DeviceId>,
    /// The latest listing has confirmed `chips`.
    pub current: bool,
    /// A claim of ours that the pod names directly.
    named_claim: Option<String>,
}

#[derive(Default)]
pub struct KnownPods {
    watched: Pods,
    /// By UID.
    chips: BTreeMap<String, PodChips>,
    /// The pods on each chip in the latest listing, whether or not their UIDs are known.
    listed: BTreeMap<DeviceId, Vec<PodName>>,
}

impl KnownPods {
    pub fn set_watched(&mut self, pods: Pods) {
        let uids: BTreeSet<_> = pods.values().map(|pod| &pod.uid).collect();
        self.chips.retain(|uid, _| uids.contains(uid));
        self.watched = pods;
    }

    /// `before` is what the watch showed before kubelet was asked.
    pub fn set_listing(&mut self, before: &Pods, listing: &Listing) {
        self.doubt_all();
        for pod in before.values().filter(|pod| pod.started && !pod.finished) {
            let Some(chips) = listing.chips_of(pod) else { continue };
            let known = self.chips.entry(pod.uid.clone()).or_default();
            // A pod never gives its chips back, so this is a kubelet that has forgotten them.
            if chips.is_empty() && !known.chips.is_empty() {
                continue;
            }
            *known = PodChips { chips, current: true, named_claim: listing.named_claim(pod) };
        }
        let by_id = listing.chips.iter().map(|(device, pods)| (device.id.clone(), pods.clone()));
        self.listed = by_id.collect();
    }

    /// No pod's chips are certain until the next listing.
    pub fn doubt_all(&mut self) {
        for known in self.chips.values_mut() {
            known.current = false;
        }
    }

    pub fn forget(&mut self, uid: &str) {
        self.chips.remove(uid);
    }

    pub fn named(&self, name: &PodName) -> Option<&Pod> {
        self.watched.get(name).map(|pod| &**pod)
    }

    /// The pods that have not begun to end.
    pub fn live(&self) -> impl Iterator<Item = &Pod> {
        self.watched.values().map(|pod| &**pod).filter(|pod| !pod.is_ending())
    }

    pub fn chips_of(&self, pod: &Pod) -> Option<&PodChips> {
        self.chips.get(&pod.uid)
    }

    pub fn listed_on(&self, chip: &DeviceId) -> &[PodName] {
        self.listed.get(chip).map_or(&[], Vec::as_slice)
    }

    pub fn spared(&self, pod: &Pod) -> Option<Spared> {
        spared(pod, self.chips_of(pod).and_then(|known| known.named_claim.as_ref()))
    }

    /// Why the pod that kubelet lists under this name would never be evicted.
    pub fn why_spared(&self, name: &PodName) -> Option<String> {
        match self.named(name) {
            None => Some("the API server has not shown it".to_owned()),
            Some(pod) if pod.is_ending() => None,
            Some(pod) => self.spared(pod).map(|spared| spared.to_string()),
        }
    }
}

impl Listing<'_> {
    /// `None` if the listing does not settle it.
    fn chips_of(&self, pod: &Pod) -> Option<BTreeSet<DeviceId>> {
        let mut chips = BTreeSet::new();
        for (device, _) in self.chips.iter().filter(|(_, pods)| pods.contains(&pod.name)) {
            if !self.is_certain(pod, device) {
                return None;
            }
            chips.insert(device.id.clone());
        }
        // Kubelet prepares claims after it has admitted a pod, and lists them only then.
        let may_get_more = pod.has_claims && pod.pending;
        let is_settled = self.pods.contains(&pod.name) && !may_get_more;
        (is_settled || !chips.is_empty()).then_some(chips)
    }

    fn is_certain(&self, pod: &Pod, device: &Device) -> bool {
        let on_chip = self.leases.values().filter(|lease| lease.items_on(&device.id).count() > 0);
        let mut owners = on_chip.map(|lease| &lease.owner);
        match self.mode.of(device) {
            // An id's name says nothing about its chip here. Only the pod's lease does.
            Mode::SoftShares | Mode::Cores => owners.any(|owner| owner.uid() == pod.uid),
            // Kubelet lists a claim by name, and the lease of a deleted claim can outlast it.
            Mode::Claims { .. } => owners.all(|owner| match owner {
                Owner::Claim { namespace, name, .. } => self.claims_named(namespace, name) == 1,
                Owner::Pod { .. } => true,
            }),
            Mode::Chips => !self.is_annotated_elsewhere(pod, device),
            Mode::Shares(_) => true,
            Mode::Observed => false,
        }
    }

    /// Under Volcano, the vendor's plugin gives a pod other chips than its ids are named after. Until
    /// the agent has mapped those ids, which it does only with `volcano`, just an annotation says so.
    fn is_annotated_elsewhere(&self, pod: &Pod, device: &Device) -> bool {
        let Some(real) = pod.annotations.get(REAL_CHIPS) else { return false };
        let has_whole_chips = pod.requests_for(&device.resource).next().is_some();
        has_whole_chips
            && pod.annotations.contains_key(PREDICATE_TIME)
            && !real.split(',').any(|name| name.trim() == device.id.0)
            && !self.id_mappings.values().any(|mapping| mapping.uid == pod.uid)
    }

    fn claims_named(&self, wanted_namespace: &str, wanted_name: &str) -> usize {
        let named = self.leases.values().filter(|lease| {
            matches!(&lease.owner, Owner::Claim { namespace, name, .. }
                if namespace == wanted_namespace && name == wanted_name)
        });
        named.count()
    }

    fn named_claim(&self, pod: &Pod) -> Option<String> {
        let is_ours = |name: &&String| self.claims_named(&pod.name.namespace, name) > 0;
        pod.named_claims.iter().find(is_ours).cloned()
    }
}
