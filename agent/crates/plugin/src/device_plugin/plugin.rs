//! The device plugin service. Admission is serial and has no time-out, so one slow answer would
//! stop every pod on the node: all are given from the snapshot, or under Volcano within a deadline.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use npu_hal::{Device, DeviceId};
use npu_kubelet::device_plugin::device_plugin_server::DevicePlugin;
use npu_kubelet::device_plugin::{self as api, Empty};
use tokio::sync::{Mutex, MutexGuard, mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};
use tracing::{info, warn};

use super::inject::{Injector, Item};
use super::volcano::VolcanoAllocator;
use npu_agent_model::{Input, Mode, Snapshot, Unit, placement};
use npu_agent_engine::EngineHandle;
use npu_agent_model::excerpt;
use npu_agent_mindcluster::admission::refusal;
use npu_agent_engine::NodeReader;

pub const OPTIONS: api::DevicePluginOptions = api::DevicePluginOptions {
    pre_start_required: false,
    get_preferred_allocation_available: true,
};

/// One resource, as offered to any kubelet.
#[derive(Clone)]
pub struct ResourcePlugin {
    pub resource: String,
    pub engine: EngineHandle,
    pub reader: NodeReader,
    pub injector: Injector,
    pub volcano: Option<Arc<Mutex<VolcanoAllocator>>>,
}

/// The service for one registration.
pub struct Plugin {
    pub offer: ResourcePlugin,
    /// How many lists are being watched. Every stream ends when the receiver is dropped.
    pub watchers: watch::Sender<usize>,
}

impl ResourcePlugin {
    fn list(&self, snapshot: &Snapshot) -> api::ListAndWatchResponse {
        // Volcano refuses a whole node on which kubelet has fewer idle chips than it counts itself,
        // and a busy chip that is Unhealthy lowers only kubelet's count.
        let sheltered = |unit: &Unit| {
            let busy = match snapshot.mode {
                Mode::Chips => unit.partition.is_none() && unit.chip.holder.is_some(),
                _ => unit.lease.is_some(),
            };
            self.volcano.is_some() && busy && !unit.chip.must_leave()
        };
        let device = |unit: Unit| {
            let injectable = self.injector.can_give(item(&unit).id)?.is_ok();
            let fit = injectable && unit.chip.offered() && overlap(snapshot, &unit).is_none();
            Some(api::Device {
                health: if fit || sheltered(&unit) { api::HEALTHY } else { api::UNHEALTHY }
                    .to_owned(),
                topology: (unit.numa_node)
                    .map(|id| api::TopologyInfo { nodes: vec![api::NumaNode { id: id.into() }] }),
                id: unit.id.0,
            })
        };
        api::ListAndWatchResponse {
            devices: snapshot.units(&self.resource).filter_map(device).collect(),
        }
    }

    /// Each list makes kubelet rewrite its checkpoint, so only a change is sent.
    async fn stream(mut self, lists: &mpsc::Sender<Result<api::ListAndWatchResponse, Status>>) {
        let mut snapshots = self.reader.snapshot.clone();
        let mut sent = None;
        while let Ok(room) = lists.reserve().await {
            let list = self.list(&snapshots.borrow_and_update());
            if sent.as_ref() != Some(&list) {
                sent = Some(list.clone());
                room.send(Ok(list));
            }
            tokio::select! {
                changed = snapshots.changed() => if changed.is_err() { break },
                () = self.injector.changed() => {}
            }
        }
    }

    /// The handshake, and whether it gives leases. Kubelet's own choice stands for a static
    /// partition, and for the whole node, which leaves nothing to choose.
    async fn handshake(&self, size: usize) -> Option<(MutexGuard<'_, VolcanoAllocator>, bool)> {
        let snapshot = self.reader.current();
        let chips = snapshot.chips_of(&self.resource).filter(|chip| !chip.is_split()).count();
        let leases = match snapshot.mode {
            Mode::Cores => true,
            Mode::SoftShares => snapshot.chips_of(&self.resource).next().is_some(),
            _ => false,
        };
        Some((self.volcano.as_ref().filter(|_| leases || size < chips)?.lock().await, leases))
    }

    async fn prefer(&self, request: api::ContainerPreferredAllocationRequest) -> Vec<DeviceId> {
        let ids = |ids: Vec<String>| -> BTreeSet<_> { ids.into_iter().map(DeviceId).collect() };
        let (available, required) =
            (ids(request.available_device_ids), ids(request.must_include_device_ids));
        let size = request.allocation_size.try_into().unwrap_or(0);
        match self.handshake(size).await {
            Some((mut it, true)) => {
                return it.prefer_leased(self, &available, &required, size).await;
            }
            Some((mut it, false)) => return it.prefer(self, &available, &required, size).await,
            None => {}
        }
        let snapshot = self.reader.current();
        if matches!(snapshot.mode_of(&self.resource), Mode::Shares(_)) {
            return least_shared(snapshot.units(&self.resource), &available, &required, size);
        }
        let among = |ids: &BTreeSet<_>| {
            Vec::from_iter(
                snapshot.chips_of(&self.resource).filter(|chip| ids.contains(&chip.device.id)),
            )
        };
        placement::choose_fit(&among(&available), &among(&required), size)
    }

    async fn grant(&self, ids: Vec<String>) -> Result<api::ContainerAllocateResponse, Status> {
        let ids: BTreeSet<_> = ids.into_iter().map(DeviceId).collect();
        let known = self.reader.current();
        let offered: BTreeSet<_> = known.units(&self.resource).map(|unit| unit.id).collect();
        if let Some(id) = ids.difference(&offered).next() {
            return Err(Status::not_found(format!(
                "this node has no {} {:?}",
                self.resource,
                excerpt(&id.0)
            )));
        }
        self.reader.counters.allocations.fetch_add(1, Ordering::Relaxed);
        let (real, grants) = match self.handshake(ids.len()).await {
            Some((mut handshake, true)) => {
                return handshake.lease(self, &ids).await.map_err(Status::failed_precondition);
            }
            Some((mut handshake, false)) => (
                handshake.claim(self, &ids).await.map_err(Status::failed_precondition)?,
                Vec::new(),
            ),
            None => (ids.clone(), ids.into_iter().map(|id| (id, None)).collect()),
        };
        let snapshot = self.reader.current();
        let units = self.check(&snapshot, &real).map_err(|why| {
            Status::failed_precondition(if self.volcano.is_some() { refusal(&why) } else { why })
        })?;
        self.log(&snapshot, &units);
        // Before the reply, so that no reset can be decided in ignorance of this.
        self.engine
            .send([Input::IdsMapped(grants), Input::Allocated(real.into_iter().collect())])
            .await;
        self.reader.pods_changed.notify_one();
        Ok(self.injector.response(&self.resource, &Vec::from_iter(units.iter().map(item))))
    }

    /// One unit for each chip or partition that `ids` name, unless one of them cannot be given:
    /// kubelet can act on a list that is a moment old.
    fn check<'a>(
        &self,
        snapshot: &'a Snapshot,
        ids: &BTreeSet<DeviceId>,
    ) -> Result<Vec<Unit<'a>>, String> {
        // A whole chip's id names that chip here, whichever kubelet's id of that name stands for.
        let named =
            |unit: Unit<'a>| Unit { chip: snapshot.chip(&unit.id).unwrap_or(unit.chip), ..unit };
        let units = snapshot.units(&self.resource).filter(|unit| ids.contains(&unit.id));
        let mut units: Vec<_> = units.map(named).collect();
        if let Some(gone) = ids.iter().find(|id| units.iter().all(|unit| unit.id != **id)) {
            return Err(format!("{gone} is no longer on offer"));
        }
        if units.len() > 1 && units.iter().any(|unit| unit.partition.is_some()) {
            return Err(format!(
                "a container can have one vNPU, and this asks for {}",
                units.len()
            ));
        }
        units.dedup_by(|a, b| a.chip.device.id == b.chip.device.id);
        let obstacle = |unit: &Unit| {
            let unfit = unit.chip.unfit().or_else(|| overlap(snapshot, unit));
            unfit.or_else(|| self.injector.obstacle(&item(unit)))
        };
        units.iter().find_map(obstacle).map_or(Ok(units), Err)
    }

    fn log(&self, snapshot: &Snapshot, units: &[Unit]) {
        let chips: Vec<_> = units.iter().map(|unit| &*unit.chip.device).collect();
        let granted = Vec::from_iter(units.iter().map(|it| item(it).id.0.as_str())).join(",");
        let all = || snapshot.chips_of(&self.resource).map(|chip| &*chip.device);
        let group = |chip: &Device| chip.wiring.map(|it| it.group);
        let mut left_out = all().filter(|it| chips.iter().all(|chip| chip.id != it.id));
        let tied = |other: &Device| {
            chips.iter().any(|chip| chip.modes.tied_to_group && group(chip) == group(other))
        };
        if left_out.any(tied) {
            warn!(chips = granted, "allocated a die without its twin, and single-die mode is off");
        }
        if placement::is_split(&chips, all()) {
            self.reader.counters.split_placements.fetch_add(1, Ordering::Relaxed);
            warn!(chips = granted, "allocated chips that are split across wiring groups");
        } else {
            info!(chips = granted, "allocated");
        }
    }
}

fn item<'a>(unit: &Unit<'a>) -> Item<'a> {
    Item::new(&unit.chip.device, unit.partition.map(|view| &*view.partition))
}

/// Why giving this would give its chip both whole and in part, if so.
fn overlap(snapshot: &Snapshot, unit: &Unit) -> Option<String> {
    let (chip, id) = (unit.chip, &unit.chip.device.id);
    if unit.partition.is_none() {
        return (chip.is_split() && snapshot.mode != Mode::Cores)
            .then(|| format!("{id} has vNPUs"));
    }
    let in_part = |holder| chip.partitions.iter().any(|it| it.holders.contains(holder));
    let whole = chip.holders.iter().find(|holder| !in_part(*holder))?;
    Some(format!("{id} is held whole by pod {whole}"))
}

/// Shares of as few chips as may be, starting with the one that has the most free.
fn least_shared<'a>(
    units: impl Iterator<Item = Unit<'a>>,
    available: &BTreeSet<DeviceId>,
    required: &BTreeSet<DeviceId>,
    size: usize,
) -> Vec<DeviceId> {
    let units: Vec<_> = units.filter(|unit| available.contains(&unit.id)).collect();
    let mut chips: Vec<_> = units.chunk_by(|a, b| a.chip.device.id == b.chip.device.id).collect();
    chips.sort_by_key(|free| {
        let begun = free.iter().any(|unit| required.contains(&unit.id));
        (!begun, free.iter().any(|unit| unit.chip.second_choice()), Reverse(free.len()))
    });
    let others = chips.into_iter().flatten().map(|it| &it.id).filter(|id| !required.contains(id));
    required.iter().chain(others).take(size).cloned().collect()
}

#[tonic::async_trait]
impl DevicePlugin for Plugin {
    type ListAndWatchStream = ReceiverStream<Result<api::ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<api::DevicePluginOptions>, Status> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let (lists, stream) = mpsc::channel(1);
        let (offer, watchers) = (self.offer.clone(), self.watchers.clone());
        watchers.send_modify(|count| *count += 1);
        tokio::spawn(async move {
            tokio::select! {
                () = offer.stream(&lists) => {}
                () = lists.closed() => {}
                () = watchers.closed() => {}
            }
            watchers.send_modify(|count| *count -= 1);
        });
        Ok(Response::new(stream.into()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<api::PreferredAllocationRequest>,
    ) -> Result<Response<api::PreferredAllocationResponse>, Status> {
        let mut container_responses = Vec::new();
        for request in request.into_inner().container_requests {
            let device_ids = self.offer.prefer(request).await.into_iter().map(|id| id.0).collect();
            container_responses.push(api::ContainerPreferredAllocationResponse { device_ids });
        }
        Ok(Response::new(api::PreferredAllocationResponse { container_responses }))
    }

    async fn allocate(
        &self,
        request: Request<api::AllocateRequest>,
    ) -> Result<Response<api::AllocateResponse>, Status> {
        let mut container_responses = Vec::new();
        for request in request.into_inner().container_requests {
            let granted = self.offer.grant(request.device_ids).await;
            container_responses.push(
                granted
                    .inspect_err(|status| warn!(why = status.message(), "allocation refused"))?,
            );
        }
        Ok(Response::new(api::AllocateResponse { container_responses }))
    }

    async fn pre_start_container(
        &self,
        _: Request<api::PreStartContainerRequest>,
    ) -> Result<Response<api::PreStartContainerResponse>, Status> {
        Ok(Response::new(api::PreStartContainerResponse {}))
    }
}
