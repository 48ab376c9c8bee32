//! A container runtime that behaves as containerd, Docker or iSula does, on the simulated host.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Mutex, MutexGuard};

use npu_kubelet::containerd::containers_server::{Containers, ContainersServer};
use npu_kubelet::isula::container_service_server::{ContainerService, ContainerServiceServer};
use npu_kubelet::runtime::v1::runtime_service_server as v1;
use npu_kubelet::runtime::v1::{ListReply, ListRequest, State, StatusReply, StatusRequest};
use npu_kubelet::runtime::v1alpha2::runtime_service_server as v1alpha2;
use npu_kubelet::{Server, containerd, isula};
use serde_json::{Value, json};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::node::Node;

type Reply<T> = Result<Response<T>, Status>;

/// What one socket serves.
#[derive(Clone, Copy)]
pub enum Api {
    Containerd,
    /// CRI v1alpha2, with no spec in a status.
    Dockershim,
    /// containerd's own API, and no CRI.
    DockersContainerd,
    Isula,
}

/// The container `main` of a pod in the namespace `team`.
#[derive(Clone, Default)]
pub struct Container {
    pub pod: &'static str,
    pub nodes: Vec<String>,
    pub variable: Option<&'static str>,
    pub privileged: bool,
    pub exited: bool,
    /// The runtime lists it, and fails to describe it.
    pub broken: bool,
}

impl Container {
    pub fn with_node(pod: &'static str, number: u32) -> Self {
        let nodes = vec!["/dev/davinci_manager".to_owned(), format!("/dev/davinci{number}")];
        Self { pod, nodes, ..Self::default() }
    }

    pub fn with_variable(pod: &'static str, value: &'static str) -> Self {
        Self { pod, variable: Some(value), ..Self::default() }
    }

    fn environment(&self) -> Value {
        json!(self.variable.map(|value| [format!("ASCEND_VISIBLE_DEVICES={value}")]))
    }

    fn spec(&self) -> Value {
        let nodes = self.nodes.iter().map(|path| json!({"path": path, "type": "c"}));
        let rules = json!([
            {"allow": self.privileged, "access": "rwm"},
            {"allow": true, "type": "c", "access": "m"},
            {"allow": true, "type": "c", "major": 1, "minor": 5, "access": "rwm"},
        ]);
        json!({
            "process": {"env": self.environment()},
            "linux": {"devices": Value::from_iter(nodes), "resources": {"devices": rules}},
        })
    }
}

#[derive(Default)]
pub struct Records {
    /// By id.
    pub containers: BTreeMap<String, Container>,
    pub listings: usize,
    pub inspections: usize,
}

#[derive(Clone, Default)]
pub struct Runtime(Arc<Mutex<Records>>);

impl Runtime {
    pub fn records(&self) -> MutexGuard<'_, Records> {
        self.0.lock().unwrap()
    }

    /// Returns the container's id.
    pub fn add(&self, container: Container) -> String {
        let id = format!("{:064x}", fastrand::u128(..));
        self.records().containers.insert(id.clone(), container);
        id
    }

    /// Listens at this path of the node's simulated host.
    pub fn serve(&self, node: &Node, path: &str, api: Api) -> Server {
        let service = Service { runtime: self.clone(), api };
        let routes = match api {
            Api::Containerd => Routes::new(v1::RuntimeServiceServer::new(service)),
            Api::Dockershim => Routes::new(v1alpha2::RuntimeServiceServer::new(service)),
            Api::DockersContainerd => Routes::new(ContainersServer::new(service)),
            Api::Isula => Routes::new(v1alpha2::RuntimeServiceServer::new(service.clone()))
                .add_service(ContainerServiceServer::new(service)),
        };
        let path = node.host_path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        Server::bind(path, routes).unwrap()
    }
}

#[derive(Clone)]
struct Service {
    runtime: Runtime,
    api: Api,
}

impl Service {
    fn find(&self, id: &str) -> Result<Container, Status> {
        let mut records = self.runtime.records();
        records.inspections += 1;
        let found = records.containers.get(id).filter(|container| !container.broken);
        found.cloned().ok_or_else(|| Status::not_found(id))
    }
}

#[tonic::async_trait]
impl v1::RuntimeService for Service {
    async fn list_containers(&self, request: Request<ListRequest>) -> Reply<ListReply> {
        let state = request.into_inner().filter.and_then(|filter| filter.state);
        let only_running = state.is_some_and(|value| value.state() == State::Running);
        let mut records = self.runtime.records();
        records.listings += 1;
        let mut containers = Vec::new();
        for (id, container) in &records.containers {
            let names = [
                ("pod.namespace", "team"),
                ("pod.name", container.pod),
                ("container.name", "main"),
            ];
            let labels = names.map(|(key, name)| (format!("io.kubernetes.{key}"), name.to_owned()));
            if !(only_running && container.exited) {
                let (id, labels) = (id.clone(), labels.into());
                containers.push(npu_kubelet::runtime::v1::Container { id, labels });
            }
        }
        Ok(Response::new(ListReply { containers }))
    }

    async fn container_status(&self, request: Request<StatusRequest>) -> Reply<StatusReply> {
        let StatusRequest { container_id, verbose } = request.into_inner();
        let container = self.find(&container_id)?;
        let details = match self.api {
            Api::Containerd => json!({"pid": 1, "runtimeSpec": container.spec()}),
            _ => json!({"pid": 1}),
        };
        let info = verbose.then(|| ("info".to_owned(), details.to_string()));
        Ok(Response::new(StatusReply { info: info.into_iter().collect() }))
    }
}

#[tonic::async_trait]
impl v1alpha2::RuntimeService for Service {
    async fn list_containers(&self, request: Request<ListRequest>) -> Reply<ListReply> {
        v1::RuntimeService::list_containers(self, request).await
    }

    async fn container_status(&self, request: Request<StatusRequest>) -> Reply<StatusReply> {
        v1::RuntimeService::container_status(self, request).await
    }
}

#[tonic::async_trait]
impl Containers for Service {
    async fn get(&self, request: Request<containerd::GetRequest>) -> Reply<containerd::GetReply> {
        if request.metadata().get("containerd-namespace").is_none_or(|name| name != "moby") {
            return Err(Status::not_found("not in this namespace"));
        }
        let json = self.find(&request.get_ref().id)?.spec().to_string().into_bytes();
        let container =
            containerd::Container { spec: Some(containerd::Spec { json }), ..Default::default() };
        Ok(Response::new(containerd::GetReply { container: Some(container) }))
    }

    async fn update(
        &self,
        _: Request<containerd::UpdateRequest>,
    ) -> Reply<containerd::UpdateReply> {
        Err(Status::unimplemented("labelling pods needs no change"))
    }
}

#[tonic::async_trait]
impl ContainerService for Service {
    async fn inspect(&self, request: Request<isula::InspectRequest>) -> Reply<isula::InspectReply> {
        let container = self.find(&request.get_ref().id)?;
        let nodes = container.nodes.iter().map(|path| json!({"PathInContainer": path}));
        let json = json!({
            "Config": {"Env": container.environment()},
            "HostConfig": {"Devices": Value::from_iter(nodes), "Privileged": container.privileged},
        });
        Ok(Response::new(isula::InspectReply { json: json.to_string() }))
    }
}
