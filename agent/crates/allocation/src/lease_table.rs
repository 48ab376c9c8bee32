//! The node's leases, and the rules by which they end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use npu_agent_model::{ContainerRef, KubeletId, Lease, Leases, Owner, PodEnd, VnpuId};
use npu_hal::DeviceId;

pub struct LeaseTable {
    leases: Leases,
    pending: PendingLeases,
}

/// What is not stored about leases.
#[derive(Default)]
struct PendingLeases {
    /// The keys of the leases that no caller has been given yet, so that no container uses them.
    unanswered: BTreeSet<String>,
    /// The UIDs of pods that the API server no longer has.
    deleted: BTreeSet<String>,
}

impl LeaseTable {
    pub fn new(leases: Leases) -> Self {
        Self { leases, pending: PendingLeases::default() }
    }

    pub fn all(&self) -> &Leases {
        &self.leases
    }

    pub fn on_chip<'a>(&'a self, chip: &'a DeviceId) -> impl Iterator<Item = &'a Arc<Lease>> {
        self.leases.values().filter(move |lease| lease.items_on(chip).next().is_some())
    }

    /// The vNPUs that the leases need, each with its template.
    pub fn wanted_vnpus(&self) -> impl Iterator<Item = (VnpuId, &str)> {
        self.leases.values().flat_map(|lease| &lease.items).filter_map(|item| {
            let (number, template) = item.partition()?;
            Some((VnpuId::new(&item.chip, number), template))
        })
    }

    pub fn wants(&self, vnpu: &VnpuId) -> bool {
        let mut items = self.leases.values().flat_map(|lease| lease.items_on(&vnpu.chip));
        items.any(|item| item.partition().is_some_and(|(number, _)| number == vnpu.number))
    }

    pub fn has_id(&self, id: &KubeletId) -> bool {
        let mut owners = self.leases.values().map(|lease| &lease.owner);
        owners.any(|owner| matches!(owner, Owner::Pod { ids, .. } if ids.contains(id)))
    }

    pub fn insert(&mut self, lease: Lease) {
        self.pending.unanswered.insert(lease.key.clone());
        self.leases.insert(lease.key.clone(), Arc::new(lease));
    }

    /// Kubelet asks once for each container of a pod, with that container's ids.
    pub fn add_ids(&mut self, key: &str, asking: Owner) {
        if let Some(lease) = self.leases.get_mut(key)
            && let Owner::Pod { ids: more, .. } = asking
            && let Owner::Pod { ids, .. } = &mut Arc::make_mut(lease).owner
        {
            ids.extend(more);
        }
    }

    pub fn mark_answered(&mut self, key: &str) {
        self.pending.unanswered.remove(key);
    }

    pub fn end(&mut self, key: &str) {
        self.end_where(|lease| lease.key == key);
    }

    /// Ends a lease whose caller has given up, unless a container may already have been given it.
    pub fn abandon(&mut self, key: &str) {
        if self.pending.unanswered.contains(key) {
            self.end(key);
        }
    }

    fn end_where(&mut self, has_ended: impl Fn(&Lease) -> bool) {
        let leases = &mut self.leases;
        leases.retain(|_, lease| !has_ended(lease));
        self.pending.unanswered.retain(|key| leases.contains_key(key));
        self.pending.deleted.retain(|uid| leases.values().any(|lease| lease.owner.uid() == uid));
    }

    /// Kubelet gives an id to a new pod only after the pod that had it has ended.
    pub fn end_superseded(&mut self, new: &Owner) {
        let Owner::Pod { uid: new_uid, ids: new_ids, .. } = new else { return };
        self.end_where(|lease| match &lease.owner {
            Owner::Pod { uid, ids, .. } => uid != new_uid && !ids.is_disjoint(new_ids),
            Owner::Claim { .. } => false,
        });
    }

    pub fn pod_ended(&mut self, uid: String, how: PodEnd) {
        self.pending.deleted.insert(uid.clone());
        self.end_where(|lease| how == PodEnd::Finished && lease.owner.uid() == uid);
    }

    /// Ends the leases of deleted pods that kubelet no longer lists. The listing alone is not
    /// enough: a kubelet that starts without the API server does not list its running pods.
    pub fn end_deleted(&mut self, listed: &[(KubeletId, ContainerRef)]) {
        let deleted = self.pending.deleted.clone();
        let holders: BTreeMap<_, _> = listed.iter().map(|(id, holder)| (id, holder)).collect();
        self.end_where(|lease| {
            let Owner::Pod { uid, name, ids } = &lease.owner else { return false };
            let is_held = |id| holders.get(id).is_some_and(|holder| holder.pod_name() == *name);
            deleted.contains(uid) && !ids.iter().any(is_held)
        });
    }
}
