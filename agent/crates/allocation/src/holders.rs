//! The containers that kubelet lists for one chip.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use npu_agent_model::ContainerRef;

/// What a container has of a chip.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum UseKind {
    Whole,
    Share(u32),
    /// The static vNPU with this number.
    Partition(u32),
    /// What a lease gives it, with the vNPU's number if that is a vNPU.
    Leased(Option<u32>),
    /// The whole chip, perhaps through a claim that other containers use too.
    Joint,
}

pub type Use = (ContainerRef, UseKind);

#[derive(Default)]
pub struct Holders {
    /// Oldest first.
    uses: Vec<Use>,
    /// The containers of `uses`, each once.
    containers: Arc<[ContainerRef]>,
    /// The containers of the last listing that had any, oldest first. Kubelets before 1.34 also
    /// list finished pods, in no order, so only this tells a finished pod from its successor.
    succession: Vec<ContainerRef>,
}

impl Holders {
    pub fn restore(succession: Vec<ContainerRef>) -> Self {
        Self { succession, ..Self::default() }
    }

    pub fn succession(&self) -> &[ContainerRef] {
        &self.succession
    }

    pub fn containers(&self) -> &Arc<[ContainerRef]> {
        &self.containers
    }

    pub fn uses(&self) -> &[Use] {
        &self.uses
    }

    /// Takes kubelet's latest listing. Returns whether it shows a container that has just arrived.
    pub fn update(&mut self, mut uses: Vec<Use>) -> bool {
        // New containers rank after all known ones, in the order of the listing.
        let mut ranks: BTreeMap<_, _> = self.succession.iter().cloned().zip(0..).collect();
        let known = if self.containers.is_empty() { 0 } else { ranks.len() };
        let mut arrived = false;
        for (container, _) in &uses {
            let next = ranks.len();
            let rank = *ranks.entry(container.clone()).or_insert(next);
            arrived |= rank >= known;
        }
        uses.sort_by_key(|(container, kind)| (ranks[container], *kind));
        uses.dedup();
        if !uses.is_empty() {
            self.succession = distinct_containers(&uses);
        }
        // Of several containers with the same exclusive use, only the newest still has it.
        let mut taken = BTreeSet::new();
        uses.reverse();
        uses.retain(|(_, kind)| {
            matches!(kind, UseKind::Leased(_) | UseKind::Joint) || taken.insert(*kind)
        });
        uses.reverse();
        self.containers = distinct_containers(&uses).into();
        self.uses = uses;
        arrived
    }
}

/// `uses` must be grouped by container.
fn distinct_containers(uses: &[Use]) -> Vec<ContainerRef> {
    let mut containers: Vec<_> = uses.iter().map(|(container, _)| container.clone()).collect();
    containers.dedup();
    containers
}
