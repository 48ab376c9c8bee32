//! The one answer to "who has this chip?". It joins kubelet's listing, the driver's processes, the
//! leases and the vNPUs, and every decision that depends on a chip's users asks it.

use std::sync::Arc;

use npu_agent_model::{
    Activity, ContainerRef, Lease, Mode, Moment, Obstacle, ObstacleKind, Owner, PartitionView,
    PodName, Timing, pods,
};

use crate::chip::Chip;
use crate::holders::UseKind;
use crate::lease_table::LeaseTable;
use crate::partitions::ManagedVnpus;

const VNPU_CHANGING: &str = "has a vNPU being made or destroyed";

#[derive(Clone, Copy)]
pub struct ChipUsers<'a> {
    pub(crate) chip: &'a Chip,
    pub(crate) leases: &'a LeaseTable,
    pub(crate) vnpus: &'a ManagedVnpus,
}

impl<'a> ChipUsers<'a> {
    /// Every container that has the chip or any part of it, oldest first.
    pub fn containers(self) -> &'a Arc<[ContainerRef]> {
        self.chip.usage.holders().containers()
    }

    pub fn pods(self) -> Vec<PodName> {
        pods(self.containers())
    }

    pub fn leases(self) -> impl Iterator<Item = &'a Arc<Lease>> {
        self.leases.on_chip(&self.chip.device.id)
    }

    /// The chip's vNPUs, each with its containers.
    pub fn vnpus(self) -> Vec<PartitionView> {
        let views = self.chip.vnpus.iter().map(|vnpu| {
            let kinds = [UseKind::Partition(vnpu.number), UseKind::Leased(Some(vnpu.number))];
            PartitionView {
                partition: vnpu.clone(),
                holders: self.containers_with(&kinds).cloned().collect(),
                made: self.vnpus.is_ours(self.chip, vnpu.number),
            }
        });
        views.collect()
    }

    /// Whether the chip has vNPUs or several pods.
    pub fn is_shared(self) -> bool {
        let differ = |pair: &[ContainerRef]| pair[0].pod_name() != pair[1].pod_name();
        !self.chip.vnpus.is_empty() || self.containers().windows(2).any(differ)
    }

    /// Whether anything may be using the chip. The text continues a sentence that begins with its id.
    pub fn activity(self, timing: &Timing, now: Moment) -> Activity {
        if let Some(lease) = self.leases().next() {
            Activity::Busy(format!("is held by {}", lease.owner))
        } else if let Some(vnpu) = self.chip.vnpus.first() {
            Activity::Busy(format!("has the vNPU {}", vnpu.id))
        } else if self.vnpus.is_changing(&self.chip.device.id) {
            Activity::Busy(VNPU_CHANGING.to_owned())
        } else {
            self.chip.usage.activity(timing, now)
        }
    }

    /// All that [`Self::activity`] could name. `answers` says whether the chip answers the driver,
    /// without which none of its vNPUs can be destroyed.
    pub fn obstacles(self, answers: bool, timing: &Timing, now: Moment) -> Vec<Obstacle> {
        use ObstacleKind::{Lasting, Pod, UnnamedPod};

        let id = &self.chip.device.id;
        let (mut all, mut leased_vnpus) = (Vec::new(), Vec::new());
        for lease in self.leases() {
            let vnpus = || lease.items_on(id).map(|item| Some(item.partition()?.0));
            let kinds: Vec<_> = vnpus().map(UseKind::Leased).collect();
            let is_listed = match &lease.owner {
                Owner::Pod { name, .. } => self.pods().contains(name),
                Owner::Claim { .. } => self.containers_with(&kinds).next().is_some(),
            };
            let kind = if is_listed { Pod } else { UnnamedPod };
            all.push(Obstacle::new(kind, format!("is held by {}", lease.owner)));
            leased_vnpus.extend(vnpus().flatten());
        }
        for vnpu in &self.chip.vnpus {
            let text = format!("has the vNPU {}", vnpu.id);
            if !answers || !self.vnpus.is_ours(self.chip, vnpu.number) {
                all.push(Obstacle::new(Lasting, text));
            } else if !leased_vnpus.contains(&vnpu.number) {
                all.push(Obstacle::new(UnnamedPod, text));
            }
        }
        if self.vnpus.is_changing(id) {
            all.push(Obstacle::new(UnnamedPod, VNPU_CHANGING));
        }
        all.extend(self.chip.usage.obstacles(timing, now));
        all
    }

    /// The containers that have the whole chip without a lease.
    pub(crate) fn whole_holders(self) -> impl Iterator<Item = &'a ContainerRef> {
        self.containers_with(&[UseKind::Whole, UseKind::Joint])
    }

    fn containers_with(self, kinds: &[UseKind]) -> impl Iterator<Item = &'a ContainerRef> {
        let uses = self.chip.usage.holders().uses().iter();
        uses.filter(|(_, kind)| kinds.contains(kind)).map(|(container, _)| container)
    }

    /// A user that got the chip under another mode, if the ids of `mode` would not keep other pods
    /// off the chip.
    pub(crate) fn user_from_other_mode(self, mode: Mode) -> Option<String> {
        if let Some(lease) = self.leases().find(|lease| !mode.serves(&lease.owner)) {
            return Some(lease.owner.to_string());
        }
        let is_unprotected = |kind: UseKind| match mode.of(&self.chip.device) {
            Mode::Chips => matches!(kind, UseKind::Share(_)),
            Mode::Shares(_) | Mode::SoftShares => kind == UseKind::Whole,
            Mode::Cores | Mode::Claims { .. } => matches!(kind, UseKind::Whole | UseKind::Share(_)),
            Mode::Observed => false,
        };
        let uses = self.chip.usage.holders().uses();
        let (pod, _) = uses.iter().find(|(_, kind)| is_unprotected(*kind))?;
        Some(format!("pod {pod}"))
    }
}
