//! The device plugin service. Admission is serial and has no time-out, so one slow answer would
//! stop every pod on the node: all are given from the snapshot.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use npu_hal::{Device, DeviceId};
use npu_kubelet::device_plugin::device_plugin_server::DevicePlugin;
use npu_kubelet::device_plugin::{self as api, Empty};
use tokio::sync::{Notify, mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};
use tracing::{info, warn};

use super::inject::Injector;
use crate::core::{ChipView, Input, Snapshot, placement};
use crate::engine::Inbox;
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
    pub pods_changed: Arc<Notify>,
}

/// The service for one registration.
pub struct Plugin {
    pub offer: Offer,
    /// How many lists are being watched. Every stream ends when the receiver is dropped.
    pub watchers: watch::Sender<usize>,
}

impl Offer {
    fn list(&self, snapshot: &Snapshot) -> api::ListAndWatchResponse {
        let device = |chip: &ChipView| api::Device {
            id: chip.device.id.to_string(),
            health: if chip.offered() { api::HEALTHY } else { api::UNHEALTHY }.to_owned(),
            topology: (chip.device.numa_node)
                .map(|id| api::TopologyInfo { nodes: vec![api::NumaNode { id: id.into() }] }),
        };
        api::ListAndWatchResponse {
            devices: snapshot.chips_of(&self.resource).map(device).collect(),
        }
    }

    /// Each list makes kubelet rewrite its checkpoint, so only a change is sent.
    async fn stream(self, lists: &mpsc::Sender<Result<api::ListAndWatchResponse, Status>>) {
        let mut snapshots = self.views.snapshot.clone();
        let mut sent = None;
        while let Ok(room) = lists.reserve().await {
            let list = self.list(&snapshots.borrow_and_update());
            if sent.as_ref() != Some(&list) {
                sent = Some(list.clone());
                room.send(Ok(list));
            }
            if snapshots.changed().await.is_err() {
                break;
            }
        }
    }

    fn prefer(
        &self,
        snapshot: &Snapshot,
        request: &api::ContainerPreferredAllocationRequest,
    ) -> Vec<String> {
        let among = |ids: &[String], usable: fn(&ChipView) -> bool| -> Vec<&Device> {
            let ids: BTreeSet<_> = ids.iter().collect();
            let chips =
                snapshot.chips_of(&self.resource).filter(|chip| ids.contains(&chip.device.id.0));
            chips.filter(|chip| usable(chip)).map(|chip| &*chip.device).collect()
        };
        let good = among(&request.available_device_ids, |it| it.offered() && !it.second_choice());
        let doubtful =
            among(&request.available_device_ids, |it| it.offered() && it.second_choice());
        let required = among(&request.must_include_device_ids, |_| true);
        let size = request.allocation_size.try_into().unwrap_or(0);
        placement::choose_sparing(&good, &doubtful, &required, size)
            .iter()
            .map(|it| it.id.to_string())
            .collect()
    }

    fn grant(
        &self,
        snapshot: &Snapshot,
        ids: &[String],
    ) -> Result<api::ContainerAllocateResponse, Status> {
        let server = || snapshot.chips_of(&self.resource);
        let mut chips = Vec::new();
        for id in ids.iter().collect::<BTreeSet<_>>() {
            let Some(chip) = server().find(|chip| chip.device.id.0 == *id) else {
                return Err(Status::not_found(format!(
                    "this node has no {} {id:.64?}",
                    self.resource
                )));
            };
            // Kubelet can act on a list that is a moment old.
            if let Some(reason) = chip.reasons.first().filter(|_| !chip.offered()) {
                return Err(Status::failed_precondition(format!(
                    "{id} is unfit: {}",
                    reason.cause
                )));
            }
            chips.push(&*chip.device);
        }
        chips.sort_by_key(|device| device.physical);
        let granted = chips.iter().map(|it| it.id.0.as_str()).collect::<Vec<_>>().join(",");
        if placement::is_split(&chips, server().map(|chip| &*chip.device)) {
            self.views.counters.split_placements.fetch_add(1, Ordering::Relaxed);
            warn!(chips = granted, "allocated chips that are split across wiring groups");
        } else {
            info!(chips = granted, "allocated");
        }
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
        let snapshot = self.offer.views.current();
        let advise = |request| api::ContainerPreferredAllocationResponse {
            device_ids: self.offer.prefer(&snapshot, request),
        };
        let container_responses = request.get_ref().container_requests.iter().map(advise).collect();
        Ok(Response::new(api::PreferredAllocationResponse { container_responses }))
    }

    async fn allocate(
        &self,
        request: Request<api::AllocateRequest>,
    ) -> Result<Response<api::AllocateResponse>, Status> {
        let snapshot = self.offer.views.current();
        let requests = request.get_ref().container_requests.iter();
        let granted: Result<_, _> =
            requests.map(|it| self.offer.grant(&snapshot, &it.device_ids)).collect();
        let container_responses =
            granted.inspect_err(|status| warn!(why = status.message(), "allocation refused"))?;
        // Before the reply, so that no reset can be decided in ignorance of this.
        let given =
            request.into_inner().container_requests.into_iter().flat_map(|it| it.device_ids);
        self.offer.inbox.send([Input::Allocated(given.map(DeviceId).collect())]).await;
        self.offer.pods_changed.notify_one();
        Ok(Response::new(api::AllocateResponse { container_responses }))
    }

    async fn pre_start_container(
        &self,
        _: Request<api::PreStartContainerRequest>,
    ) -> Result<Response<api::PreStartContainerResponse>, Status> {
        Ok(Response::new(api::PreStartContainerResponse {}))
    }
}
