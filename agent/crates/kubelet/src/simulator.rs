//! Kubelet's device manager and pod-resources service, with the quirks that plugins trip over.

use std::collections::BTreeMap;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use tokio::sync::{oneshot, watch};
use tonic::service::Routes;
use tonic::transport::Channel;
use tonic::{Request, Response, Status, Streaming};

use crate::device_plugin::device_plugin_client::DevicePluginClient;
use crate::device_plugin::registration_server::{Registration, RegistrationServer};
use crate::device_plugin::{self as api, Empty};
use crate::pod_resources::pod_resources_lister_server::{
    PodResourcesLister, PodResourcesListerServer,
};
use crate::{Server, connect, pod_resources as pods};

/// What kubelet knows.
#[derive(Default)]
pub struct View {
    /// The registered plugins, by resource name. A plugin is removed when its stream ends.
    pub plugins: BTreeMap<String, Plugin>,
    /// Each list received, with its resource name. Only the last [`MAX_HISTORY`] are kept.
    pub lists: Vec<(String, Vec<api::Device>)>,
    pub pods: Vec<pods::PodResources>,
    pub registrations: usize,
    pub open_streams: usize,
    /// Incremented when kubelet stops or restarts, which ends every stream.
    epoch: u64,
}

pub const MAX_HISTORY: usize = 1000;

pub struct Plugin {
    pub endpoint: String,
    pub devices: Vec<api::Device>,
    pub client: DevicePluginClient<Channel>,
    options: api::DevicePluginOptions,
    close: oneshot::Sender<()>,
}

impl View {
    /// The healthy ids of a resource.
    pub fn allocatable(&self, resource: &str) -> Vec<String> {
        let devices = self.plugins.get(resource).into_iter().flat_map(|plugin| &plugin.devices);
        devices
            .filter(|device| device.health == api::HEALTHY)
            .map(|device| device.id.clone())
            .collect()
    }

    fn in_use(&self, id: &String) -> bool {
        let containers = self.pods.iter().flat_map(|pod| &pod.containers);
        containers
            .flat_map(|container| &container.devices)
            .any(|devices| devices.device_ids.contains(id))
    }
}

pub struct Kubelet {
    service: Service,
    pod_resources_socket: PathBuf,
    servers: Vec<Server>,
}

#[derive(Clone)]
struct Service {
    plugin_dir: Arc<Path>,
    view: watch::Sender<View>,
}

impl Kubelet {
    /// A kubelet that has not started yet.
    pub fn new(plugin_dir: &Path, pod_resources_socket: &Path) -> Self {
        Self {
            service: Service { plugin_dir: plugin_dir.into(), view: watch::Sender::default() },
            pod_resources_socket: pod_resources_socket.into(),
            servers: Vec::new(),
        }
    }

    /// Starts, or restarts: deletes every socket in the plugin directory, then listens.
    pub fn start(&mut self) -> io::Result<()> {
        self.stop();
        fs::create_dir_all(&self.service.plugin_dir)?;
        for entry in fs::read_dir(&self.service.plugin_dir)?.flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_socket()) {
                // The plugin may have removed its socket already.
                let _ = fs::remove_file(entry.path());
            }
        }
        self.replace_sockets()
    }

    /// Recreates kubelet's own sockets, leaving plugins' sockets and streams as they are.
    pub fn replace_sockets(&mut self) -> io::Result<()> {
        self.servers.clear();
        fs::create_dir_all(self.pod_resources_socket.parent().unwrap_or(Path::new(".")))?;
        let lister = Routes::new(PodResourcesListerServer::new(self.service.clone()));
        self.servers.push(Server::bind(self.pod_resources_socket.clone(), lister)?);
        let registration = Routes::new(RegistrationServer::new(self.service.clone()));
        self.servers
            .push(Server::bind(self.service.plugin_dir.join(api::KUBELET_SOCKET), registration)?);
        Ok(())
    }

    /// Stops serving and ends every plugin stream. The pods stay listed.
    pub fn stop(&mut self) {
        self.servers.clear();
        self.service.view.send_modify(|view| {
            view.epoch += 1;
            view.plugins.clear();
        });
    }

    pub fn view(&self) -> watch::Receiver<View> {
        self.service.view.subscribe()
    }

    /// Admits a pod with one container, `main`, in the namespace `default`.
    pub async fn admit(
        &self,
        pod: &str,
        resource: &str,
        count: usize,
    ) -> Result<(Vec<String>, api::ContainerAllocateResponse), Status> {
        let (mut client, options, mut free) = {
            let view = self.service.view.borrow();
            let plugin = view.plugins.get(resource).ok_or_else(|| Status::not_found(resource))?;
            let mut free = view.allocatable(resource);
            free.retain(|id| !view.in_use(id));
            (plugin.client.clone(), plugin.options, free)
        };
        if free.len() < count {
            return Err(Status::resource_exhausted(format!("only {} free", free.len())));
        }
        // Kubelet's order is arbitrary, so a plugin must not rely on it.
        free.reverse();
        if options.get_preferred_allocation_available {
            let container_requests = vec![api::ContainerPreferredAllocationRequest {
                available_device_ids: free.clone(),
                must_include_device_ids: Vec::new(),
                allocation_size: count as i32,
            }];
            let request = api::PreferredAllocationRequest { container_requests };
            let preferred = client.get_preferred_allocation(request).await?.into_inner();
            let preferred = preferred.container_responses.into_iter().next().unwrap_or_default();
            free.sort_by_key(|id| !preferred.device_ids.contains(id));
        }
        free.truncate(count);
        let container_requests = vec![api::ContainerAllocateRequest { device_ids: free.clone() }];
        let mut reply =
            client.allocate(api::AllocateRequest { container_requests }).await?.into_inner();
        let reply =
            reply.container_responses.pop().ok_or_else(|| Status::internal("no response"))?;
        self.record(pod, resource, free.clone());
        Ok((free, reply))
    }

    /// Lists a pod as holding these devices, with no call to the plugin.
    pub fn record(&self, pod: &str, resource: &str, device_ids: Vec<String>) {
        let devices = vec![pods::ContainerDevices { resource_name: resource.into(), device_ids }];
        self.add(pod, pods::ContainerResources { devices, ..Default::default() });
    }

    /// Lists a pod as holding these devices of a DRA driver, through a claim named after the pod.
    pub fn record_claim(&self, pod: &str, driver: &str, pool: &str, devices: &[&str]) {
        let resource = |device: &&str| pods::ClaimResource {
            driver_name: driver.into(),
            pool_name: pool.into(),
            device_name: (*device).into(),
        };
        let dynamic_resources = vec![pods::DynamicResource {
            claim_name: pod.into(),
            claim_namespace: "default".into(),
            claim_resources: devices.iter().map(resource).collect(),
        }];
        self.add(pod, pods::ContainerResources { dynamic_resources, ..Default::default() });
    }

    fn add(&self, pod: &str, container: pods::ContainerResources) {
        let containers = vec![pods::ContainerResources { name: "main".into(), ..container }];
        let pod = pods::PodResources { name: pod.into(), namespace: "default".into(), containers };
        self.service.view.send_modify(|view| view.pods.push(pod));
    }

    pub fn forget_lists(&self) {
        self.service.view.send_modify(|view| view.lists.clear());
    }

    pub fn remove(&self, pod: &str) {
        self.service.view.send_modify(|view| view.pods.retain(|listed| listed.name != pod));
    }
}

impl Service {
    async fn follow(
        self,
        resource: String,
        mut stream: Streaming<api::ListAndWatchResponse>,
        mut closed: oneshot::Receiver<()>,
        epoch: u64,
    ) {
        let mut view = self.view.subscribe();
        let mut superseded = false;
        loop {
            let list = tokio::select! {
                list = stream.message() => list.ok().flatten(),
                _ = view.wait_for(|view| view.epoch != epoch) => None,
                // A newer registration drops the sender, and leaves this stream running.
                close_signal = &mut closed, if !superseded => match close_signal {
                    Ok(()) => None,
                    Err(_) => { superseded = true; continue }
                },
            };
            let Some(list) = list else { break };
            self.view.send_modify(|view| {
                if let Some(plugin) = view.plugins.get_mut(&resource) {
                    plugin.devices.clone_from(&list.devices);
                }
                view.lists.drain(..view.lists.len().saturating_sub(MAX_HISTORY - 1));
                view.lists.push((resource.clone(), list.devices));
            });
        }
        self.view.send_modify(|view| {
            view.open_streams -= 1;
            // Kubelet finds the connection by resource name, so it may close a newer one.
            if view.epoch == epoch
                && let Some(newest) = view.plugins.remove(&resource)
            {
                let _ = newest.close.send(());
            }
        });
    }
}

#[tonic::async_trait]
impl Registration for Service {
    async fn register(
        &self,
        request: Request<api::RegisterRequest>,
    ) -> Result<Response<Empty>, Status> {
        let api::RegisterRequest { version, endpoint, resource_name, .. } = request.into_inner();
        if version != api::VERSION || endpoint.contains('/') || !resource_name.contains('/') {
            return Err(Status::invalid_argument("bad version, endpoint or resource name"));
        }
        let epoch = self.view.borrow().epoch;
        let mut client = DevicePluginClient::new(connect(&self.plugin_dir.join(&endpoint)).await?);
        let options = client.get_device_plugin_options(Empty {}).await?.into_inner();
        let stream = client.list_and_watch(Empty {}).await?.into_inner();
        if self.view.borrow().epoch != epoch {
            return Err(Status::unavailable("kubelet restarted"));
        }
        let (close, closed) = oneshot::channel();
        self.view.send_modify(|view| {
            let plugin = Plugin { endpoint, devices: Vec::new(), client, options, close };
            view.plugins.insert(resource_name.clone(), plugin);
            view.registrations += 1;
            view.open_streams += 1;
        });
        tokio::spawn(self.clone().follow(resource_name, stream, closed, epoch));
        Ok(Response::new(Empty {}))
    }
}

#[tonic::async_trait]
impl PodResourcesLister for Service {
    async fn list(
        &self,
        _: Request<pods::ListPodResourcesRequest>,
    ) -> Result<Response<pods::ListPodResourcesResponse>, Status> {
        let pod_resources = self.view.borrow().pods.clone();
        Ok(Response::new(pods::ListPodResourcesResponse { pod_resources }))
    }
}
