//! The device plugin's gRPC service.

use npu_agent_model::KubeletId;
use npu_kubelet::device_plugin::device_plugin_server::DevicePlugin;
use npu_kubelet::device_plugin::{self as api, Empty};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};
use tracing::warn;

use super::device_list::stream_lists;
use super::plugin::ResourcePlugin;

pub const OPTIONS: api::DevicePluginOptions = api::DevicePluginOptions {
    pre_start_required: false,
    get_preferred_allocation_available: true,
};

/// The service for one registration.
pub struct PluginService {
    pub plugin: ResourcePlugin,
    /// The number of open ListAndWatch streams. They all end when the receiver is dropped.
    pub open_streams: watch::Sender<usize>,
}

#[tonic::async_trait]
impl DevicePlugin for PluginService {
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
        let plugin = self.plugin.clone();
        let open_streams = self.open_streams.clone();
        open_streams.send_modify(|count| *count += 1);
        tokio::spawn(async move {
            tokio::select! {
                () = stream_lists(plugin, &lists) => {}
                () = lists.closed() => {}
                () = open_streams.closed() => {}
            }
            open_streams.send_modify(|count| *count -= 1);
        });
        Ok(Response::new(stream.into()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<api::PreferredAllocationRequest>,
    ) -> Result<Response<api::PreferredAllocationResponse>, Status> {
        let mut container_responses = Vec::new();
        for request in request.into_inner().container_requests {
            let preferred = self.plugin.prefer(request.into()).await;
            let device_ids = preferred.into_iter().map(|id| id.0).collect();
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
            let ids = request.device_ids.into_iter().map(KubeletId).collect();
            match self.plugin.allocate(ids).await {
                Ok(response) => container_responses.push(response),
                Err(error) => {
                    warn!(why = error.to_string(), "allocation refused");
                    return Err(error.into());
                }
            }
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
