//! What a claim can be given: a whole chip, or a static vNPU, which the agent did not create.

use std::collections::BTreeSet;
use std::iter::once;
use std::sync::Arc;

use npu_agent_model::{
    ChipView, ContainerRef, KubeletId, Lease, Owner, PartitionView, PodName, Snapshot,
};
use npu_hal::{Access, DeviceId, Template};
use thiserror::Error;

/// A device's name is a DNS label.
const MAX_NAME_CHARACTERS: usize = 63;

#[derive(Clone, Copy)]
pub struct ClaimableDevice<'a> {
    pub chip: &'a ChipView,
    /// Set for a static vNPU.
    pub partition: Option<&'a PartitionView>,
}

/// Why a device can take no new claim.
#[derive(Debug, Error)]
pub enum Unclaimable {
    #[error("{0}")]
    Unfit(String),
    #[error("{chip} has the vNPU {vnpu}")]
    HasStaticVnpu { chip: DeviceId, vnpu: DeviceId },
    #[error("{device} is held by pod {pod}")]
    HeldWithoutClaim { device: DeviceId, pod: PodName },
}

/// The leases of prepared claims. The notes of each map a device's name to its request's name.
pub fn claim_leases(snapshot: &Snapshot) -> impl Iterator<Item = &Lease> {
    snapshot.leases.values().map(Arc::as_ref).filter(|lease| is_claim(lease))
}

fn is_claim(lease: &Lease) -> bool {
    matches!(lease.owner, Owner::Claim { .. })
}

/// The id of a claimed device, if the core cannot learn of its use from a lease. That is so for a
/// static vNPU, and for a chip whose lease is lost.
pub fn unleased_id(snapshot: &Snapshot, name: &str) -> Option<KubeletId> {
    let device = ClaimableDevice::find(snapshot, name)?;
    let unleased = device.partition.is_some() || device.claim(snapshot).is_none();
    unleased.then(|| KubeletId::named_after(device.id()))
}

fn static_vnpus(chip: &ChipView) -> impl Iterator<Item = &PartitionView> {
    chip.partitions.iter().filter(|vnpu| !vnpu.made)
}

impl<'a> ClaimableDevice<'a> {
    /// Each chip, split or not, followed by its static vNPUs.
    pub fn all(snapshot: &'a Snapshot) -> impl Iterator<Item = Self> {
        snapshot.chips.iter().flat_map(|chip| {
            let vnpus = static_vnpus(chip).map(move |vnpu| Self { chip, partition: Some(vnpu) });
            once(Self { chip, partition: None }).chain(vnpus)
        })
    }

    pub fn find(snapshot: &'a Snapshot, name: &str) -> Option<Self> {
        Self::all(snapshot).find(|device| device.name() == name)
    }

    pub fn id(self) -> &'a DeviceId {
        self.partition.map_or(&self.chip.device.id, |vnpu| &vnpu.partition.id)
    }

    /// Its name in ResourceSlices and claims.
    pub fn name(self) -> String {
        let for_label = |character: char| {
            if character.is_ascii_alphanumeric() { character.to_ascii_lowercase() } else { '-' }
        };
        let name: String = self.id().0.chars().take(MAX_NAME_CHARACTERS).map(for_label).collect();
        name.trim_matches('-').to_owned()
    }

    pub fn template(self) -> Option<&'a Template> {
        self.partition.map(|vnpu| &vnpu.partition.template)
    }

    pub fn holders(self) -> &'a [ContainerRef] {
        self.partition.map_or(&*self.chip.holders, |vnpu| &vnpu.holders)
    }

    /// The lease of the prepared claim that has this device.
    pub fn claim(self, snapshot: &'a Snapshot) -> Option<&'a Lease> {
        let name = self.name();
        let has_device = |lease: &&Lease| is_claim(lease) && lease.notes.contains_key(&name);
        match self.partition {
            None => self.chip.leases.iter().map(Arc::as_ref).find(has_device),
            // A static vNPU is not an item of its lease, so its chip does not list that lease.
            Some(_) => claim_leases(snapshot).find(has_device),
        }
    }

    /// What the containers of `lease` get for this device. `None` while the vNPU that the lease
    /// asks for does not exist.
    pub fn access(self, lease: &Lease) -> Option<&'a Access> {
        if let Some(vnpu) = self.partition {
            return Some(&vnpu.partition.access);
        }
        let item = lease.items_on(&self.chip.device.id).next()?;
        let Some((number, _template)) = item.partition() else {
            return Some(&self.chip.device.access);
        };
        let mut vnpus = self.chip.partitions.iter();
        let created = vnpus.find(|vnpu| vnpu.made && vnpu.partition.number == number)?;
        Some(&created.partition.access)
    }

    /// Whether it can take a new claim. An existing claim is no obstacle here, since the scheduler
    /// knows of it. The scheduler does not know of the chips that `device_plugin_pods` hold.
    pub fn check_claimable(
        self,
        device_plugin_pods: &BTreeSet<PodName>,
    ) -> Result<(), Unclaimable> {
        if let Some(why) = self.chip.unfit() {
            return Err(Unclaimable::Unfit(why));
        }
        if self.partition.is_none()
            && let Some(vnpu) = static_vnpus(self.chip).next()
        {
            let (chip, vnpu) = (self.id().clone(), vnpu.partition.id.clone());
            return Err(Unclaimable::HasStaticVnpu { chip, vnpu });
        }
        let mut pods = self.holders().iter().map(ContainerRef::pod_name);
        match pods.find(|pod| device_plugin_pods.contains(pod)) {
            Some(pod) => Err(Unclaimable::HeldWithoutClaim { device: self.id().clone(), pod }),
            None => Ok(()),
        }
    }
}
