//! Answers kubelet's two calls of a pod's admission: GetPreferredAllocation and Allocate.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use npu_agent_allocation::placement;
use npu_agent_model::{Input, KubeletId, Mode, Snapshot, Unit};
use npu_hal::Device;
use npu_kubelet::device_plugin::ContainerAllocateResponse;
use tokio::sync::{Mutex, MutexGuard, watch};
use tracing::{info, warn};

use super::allocatable::AllocatableWriter;
use super::busy_ids::BusyIds;
use super::error::AllocateError;
use super::inject::InjectedDevice;
use super::preference::{PreferenceRequest, preferred_ids};
use super::resource::Resource;
use super::units::{checked_units, takes_new_work};
use super::volcano::VolcanoAllocator;

/// The plugin of one resource. It outlives each registration with kubelet.
#[derive(Clone)]
pub struct ResourcePlugin {
    pub resource: Resource,
    pub busy_ids: watch::Receiver<BusyIds>,
    pub allocatable: AllocatableWriter,
    /// Present if Volcano schedules this resource. All such resources share one allocator.
    pub volcano: Option<Arc<Mutex<VolcanoAllocator>>>,
}

/// Who decides what a container gets for its ids.
enum Chooser<'a> {
    /// Each id stands for what it is named after.
    Kubelet,
    /// Volcano chose whole chips, and kubelet's ids are mapped to them.
    VolcanoChips(MutexGuard<'a, VolcanoAllocator>),
    /// The ids only count cores or percents, and a lease records what Volcano chose.
    VolcanoLease(MutexGuard<'a, VolcanoAllocator>),
}

impl ResourcePlugin {
    /// Even under Volcano, kubelet's choice stands for a static vNPU, and for a request for all of
    /// the node's chips, which leaves nothing to choose.
    async fn chooser(&self, size: usize) -> Chooser<'_> {
        let Some(volcano) = &self.volcano else { return Chooser::Kubelet };
        let snapshot = self.resource.reader.current();
        let chips = || snapshot.chips_of(&self.resource.name);
        let takes_lease = match snapshot.mode {
            Mode::Cores => true,
            Mode::SoftShares => chips().next().is_some(),
            _ => false,
        };
        let whole_chips = chips().filter(|chip| !chip.is_split()).count();
        if takes_lease {
            Chooser::VolcanoLease(volcano.lock().await)
        } else if size < whole_chips {
            Chooser::VolcanoChips(volcano.lock().await)
        } else {
            Chooser::Kubelet
        }
    }

    /// This cannot fail. An empty answer is harmless, and an error would fail the pod.
    pub async fn prefer(&self, mut request: PreferenceRequest) -> Vec<KubeletId> {
        let resource = &self.resource;
        let some_are_unfit = self.remove_unfit(&mut request.available);
        let request = &request;
        let advice = match self.chooser(request.size).await {
            Chooser::Kubelet => preferred_ids(&resource.reader.current(), &resource.name, request),
            Chooser::VolcanoChips(mut volcano) => volcano.prefer_chips(resource, request).await,
            Chooser::VolcanoLease(mut volcano) => volcano.prefer_leased(resource, request).await,
        };
        // Kubelet fills a short answer with any ids that it holds to be healthy.
        if some_are_unfit { request.complete(advice) } else { advice }
    }

    /// Kubelet can offer a withheld chip's ids if it has freed them before the agent has seen their
    /// pod end. Returns whether there were any.
    fn remove_unfit(&self, available: &mut BTreeSet<KubeletId>) -> bool {
        let (resource, offered) = (&self.resource, available.len());
        let snapshot = resource.reader.current();
        for unit in snapshot.units(&resource.name) {
            if !takes_new_work(resource, &snapshot, &unit) {
                available.remove(&unit.id);
            }
        }
        available.len() < offered
    }

    pub async fn allocate(
        &self,
        ids: BTreeSet<KubeletId>,
    ) -> Result<ContainerAllocateResponse, AllocateError> {
        let resource = &self.resource;
        self.check_known(&ids)?;
        resource.engine.activity.counters.allocations.fetch_add(1, Ordering::Relaxed);
        // `given` are the ids that are named after what the container gets.
        let (given, cleared_mappings) = match self.chooser(ids.len()).await {
            Chooser::VolcanoLease(mut volcano) => return volcano.lease(resource, &ids).await,
            Chooser::VolcanoChips(mut volcano) => {
                let chips = volcano.map_to_chips(resource, &ids).await?;
                (chips.iter().map(KubeletId::named_after).collect(), Vec::new())
            }
            Chooser::Kubelet => (ids.clone(), ids.into_iter().map(|id| (id, None)).collect()),
        };
        let snapshot = resource.reader.current();
        let units = checked_units(resource, &snapshot, &given).map_err(|error| {
            if self.volcano.is_some() {
                AllocateError::NotAdmitted(error.to_string())
            } else {
                AllocateError::Unit(error)
            }
        })?;
        self.log_allocation(&snapshot, &units);
        // The core is told before kubelet is, so that it cannot decide to reset these chips.
        let allocated = Input::Allocated(given.into_iter().collect());
        resource.engine.send([Input::IdsMapped(cleared_mappings), allocated]).await;
        resource.engine.request_pod_listing();
        let devices: Vec<_> = units.iter().map(InjectedDevice::of_unit).collect();
        Ok(resource.injector.response(&resource.name, &devices))
    }

    fn check_known(&self, ids: &BTreeSet<KubeletId>) -> Result<(), AllocateError> {
        let Resource { name, reader, .. } = &self.resource;
        let known: BTreeSet<_> = reader.current().units(name).map(|unit| unit.id).collect();
        match ids.difference(&known).next() {
            Some(id) => Err(AllocateError::UnknownId { resource: name.clone(), id: id.clone() }),
            None => Ok(()),
        }
    }

    /// Also counts a placement that is split across wiring groups.
    fn log_allocation(&self, snapshot: &Snapshot, units: &[Unit]) {
        let names: Vec<_> =
            units.iter().map(|unit| InjectedDevice::of_unit(unit).id.0.as_str()).collect();
        let names = names.join(",");
        let given: Vec<_> = units.iter().map(|unit| &*unit.chip.device).collect();
        let all_chips = || snapshot.chips_of(&self.resource.name).map(|chip| &*chip.device);
        let group = |chip: &Device| chip.wiring.map(|wiring| wiring.group);
        let is_left_out = |other: &Device| given.iter().all(|chip| chip.id != other.id);
        let is_twin = |other: &Device| {
            given.iter().any(|chip| chip.modes.tied_to_group && group(chip) == group(other))
        };
        if all_chips().any(|other| is_left_out(other) && is_twin(other)) {
            warn!(chips = names, "allocated a die without its twin, and single-die mode is off");
        }
        if placement::is_split(&given, all_chips()) {
            let counters = &self.resource.engine.activity.counters;
            counters.split_placements.fetch_add(1, Ordering::Relaxed);
            warn!(chips = names, "allocated chips that are split across wiring groups");
        } else {
            info!(chips = names, "allocated");
        }
    }
}
