//! The device plugin service. Admission is serial and has no time-out, so one slow answer would
//! stop every pod on the node: all are given from the snapshot, or under Volcano within a deadline.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use npu_hal::DeviceId;
use npu_kubelet::device_plugin::device_plugin_server::DevicePlugin;
use npu_kubelet::device_plugin::{self as api, Empty};
use tokio::sync::{Mutex, MutexGuard, mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};
use tracing::{info, warn};

use super::inject::Injector;
use super::volcano::Handshake;
use crate::core::{ChipView, Input, Snapshot, placement};
use crate::engine::Inbox;
use crate::mindcluster::admission::refusal;
use crate::views::Views;

pub const OPTIONS: api::DevicePluginOptions = api::DevicePluginOptions {
    pre_start_required: false,
    get_preferred_allocation_available: true,
};

/// One resource, as offered to any kubelet.
#[derive(Clone)]
pub struct Offer {
    pub resource: String,
    pub inbox: Inbox,
    pub views: Views,
    pub injector: Injector,
    pub volcano: Option<Arc<Mutex<Handshake>>>,
}

/// The service for one registration.
pub struct Plugin {
    pub offer: Offer,
    /// How many lists are being watched. Every stream ends when the receiver is dropped.
    pub watchers: watch::Sender<usize>,
}

impl Offer {
    fn list(&self, snapshot: &Snapshot) -> api::ListAndWatchResponse {
        // Volcano refuses a whole node on which kubelet has fewer idle chips than it counts itself,
        // and a busy chip that is Unhealthy lowers only kubelet's count.
        let sheltered =
            |chip: &ChipView| self.volcano.is_some() && chip.holder.is_some() && !chip.must_leave();
        let device = |own: &ChipView| {
            let moved = || snapshot.chips.iter().find(|it| it.kubelet_id == own.device.id);
            let chip = if own.kubelet_id == own.device.id { own } else { moved().unwrap_or(own) };
            let givable = self.injector.can_give(&chip.device.id)?.is_ok();
            Some(api::Device {
                id: own.device.id.to_string(),
                health: if givable && chip.offered() || sheltered(chip) {
                    api::HEALTHY
                } else {
                    api::UNHEALTHY
                }
                .to_owned(),
                topology: (own.device.numa_node)
                    .map(|id| api::TopologyInfo { nodes: vec![api::NumaNode { id: id.into() }] }),
            })
        };
        api::ListAndWatchResponse {
            devices: snapshot.chips_of(&self.resource).filter_map(device).collect(),
        }
    }

    /// Each list makes kubelet rewrite its checkpoint, so only a change is sent.
    async fn stream(mut self, lists: &mpsc::Sender<Result<api::ListAndWatchResponse, Status>>) {
        let mut snapshots = self.views.snapshot.clone();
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

    /// The handshake, unless the request is for the whole node and so leaves nothing to choose.
    async fn handshake(&self, size: usize) -> Option<MutexGuard<'_, Handshake>> {
        let whole = size >= self.views.current().chips_of(&self.resource).count();
        Some(self.volcano.as_ref().filter(|_| !whole)?.lock().await)
    }

    async fn prefer(&self, request: api::ContainerPreferredAllocationRequest) -> Vec<DeviceId> {
        let ids = |ids: Vec<String>| -> BTreeSet<_> { ids.into_iter().map(DeviceId).collect() };
        let (available, required) =
            (ids(request.available_device_ids), ids(request.must_include_device_ids));
        let size = request.allocation_size.try_into().unwrap_or(0);
        if let Some(mut handshake) = self.handshake(size).await {
            return handshake.prefer(self, &available, &required, size).await;
        }
        let snapshot = self.views.current();
        let among = |ids: &BTreeSet<_>| {
            Vec::from_iter(
                snapshot.chips_of(&self.resource).filter(|chip| ids.contains(&chip.device.id)),
            )
        };
        placement::choose_fit(&among(&available), &among(&required), size)
    }

    async fn grant(&self, ids: Vec<String>) -> Result<api::ContainerAllocateResponse, Status> {
        let ids: BTreeSet<_> = ids.into_iter().map(DeviceId).collect();
        let known = self.views.current();
        if let Some(id) =
            ids.iter().find(|id| !known.chips_of(&self.resource).any(|chip| chip.device.id == **id))
        {
            return Err(Status::not_found(format!(
                "this node has no {} {:.64?}",
                self.resource, id.0
            )));
        }
        let (real, grants) = match self.handshake(ids.len()).await {
            Some(mut handshake) => (
                handshake.claim(self, &ids).await.map_err(Status::failed_precondition)?,
                Vec::new(),
            ),
            None => (ids.clone(), ids.into_iter().map(|id| (id, None)).collect()),
        };
        let snapshot = self.views.current();
        let chips: Vec<_> = snapshot
            .chips_of(&self.resource)
            .filter(|chip| real.contains(&chip.device.id))
            .collect();
        // Kubelet can act on a list that is a moment old.
        let obstacle = |chip: &ChipView| match self.injector.can_give(&chip.device.id) {
            Some(givable) => chip.unfit().or(givable.err()),
            None => Some(format!("{} is not in the CDI spec yet", chip.device.id)),
        };
        if let Some(why) = chips.iter().copied().find_map(obstacle) {
            return Err(Status::failed_precondition(if self.volcano.is_some() {
                refusal(&why)
            } else {
                why
            }));
        }
        let chips: Vec<_> = chips.into_iter().map(|chip| &*chip.device).collect();
        let granted = chips.iter().map(|it| it.id.0.as_str()).collect::<Vec<_>>().join(",");
        if placement::is_split(&chips, snapshot.chips_of(&self.resource).map(|chip| &*chip.device))
        {
            self.views.counters.split_placements.fetch_add(1, Ordering::Relaxed);
            warn!(chips = granted, "allocated chips that are split across wiring groups");
        } else {
            info!(chips = granted, "allocated");
        }
        // Before the reply, so that no reset can be decided in ignorance of this.
        self.inbox
            .send([Input::Granted(grants), Input::Allocated(real.into_iter().collect())])
            .await;
        self.views.pods_changed.notify_one();
        Ok(self.injector.response(&chips))
    }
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
