//! Reads one container's devices. CRI has no field for them, so each runtime is asked in its own way.
//!
//! A privileged container can open every device, so only its variable says which chips it uses.

use std::path::PathBuf;

use npu_kubelet::containerd::GetRequest;
use npu_kubelet::containerd::containers_client::ContainersClient;
use npu_kubelet::isula::InspectRequest;
use npu_kubelet::isula::container_service_client::ContainerServiceClient;
use serde::Deserialize;
use tonic::Request;
use tonic::metadata::MetadataValue;

use super::connection::{Connection, MAX_REPLY_BYTES, reply};
use super::cri::Cri;
use super::devices::Devices;

/// `None` if no socket describes the container, as when it has just been removed.
pub async fn inspect(
    cri: &mut Cri,
    connections: &[Connection],
    id: &str,
    variable: &str,
) -> Option<Devices> {
    if let Some(spec) = spec_from_cri(cri, id).await {
        return Some(spec.devices(variable));
    }
    for connection in connections {
        if let Some(spec) = spec_from_docker(connection, id).await {
            return Some(spec.devices(variable));
        }
    }
    Some(from_isula(&cri.connection, id).await?.devices(variable))
}

/// containerd and CRI-O put the spec in a verbose status.
async fn spec_from_cri(cri: &mut Cri, id: &str) -> Option<OciSpec> {
    let json = cri.verbose_info(id).await.ok()??;
    Some(serde_json::from_str::<VerboseInfo>(&json).ok()?.runtime_spec)
}

/// Docker's shims do not, but Docker runs its containers in a containerd, under the same ids.
async fn spec_from_docker(containerd: &Connection, id: &str) -> Option<OciSpec> {
    let client = ContainersClient::new(containerd.channel.clone());
    let mut request = Request::new(GetRequest { id: id.to_owned() });
    request.metadata_mut().insert("containerd-namespace", MetadataValue::from_static("moby"));
    let found = reply(client.max_decoding_message_size(MAX_REPLY_BYTES).get(request)).await.ok()?;
    serde_json::from_slice(&found.container?.spec?.json).ok()
}

async fn from_isula(isulad: &Connection, id: &str) -> Option<IsulaContainer> {
    let client = ContainerServiceClient::new(isulad.channel.clone());
    let request = InspectRequest { id: id.to_owned() };
    let found = reply(client.max_decoding_message_size(MAX_REPLY_BYTES).inspect(request)).await;
    serde_json::from_str(&found.ok()?.json).ok()
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct VerboseInfo {
    runtime_spec: OciSpec,
}

#[derive(Deserialize)]
pub struct OciSpec {
    process: Process,
    linux: Linux,
}

#[derive(Deserialize)]
struct Process {
    #[serde(alias = "Env")]
    env: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Linux {
    devices: Option<Vec<SpecNode>>,
    resources: Option<Resources>,
}

#[derive(Deserialize)]
pub struct SpecNode {
    /// In the container.
    pub path: PathBuf,
    #[serde(default)]
    pub major: u64,
    #[serde(default)]
    pub minor: u64,
    #[serde(rename = "type")]
    kind: String,
}

#[derive(Deserialize)]
struct Resources {
    devices: Option<Vec<DeviceRule>>,
}

/// A rule of the device cgroup.
#[derive(Deserialize)]
struct DeviceRule {
    allow: bool,
    major: Option<i64>,
    access: Option<String>,
}

impl DeviceRule {
    /// Ordinary containers may have such a rule for `m`, which only lets them create nodes.
    fn opens_every_device(&self) -> bool {
        self.allow
            && self.major.is_none_or(|major| major < 0)
            && self.access.as_ref().is_none_or(|access| access.contains(['r', 'w']))
    }
}

impl OciSpec {
    fn devices(self, variable: &str) -> Devices {
        let (nodes, environment) = self.into_parts();
        Devices::new(nodes.into_iter().map(|node| node.path), &environment, variable)
    }

    /// The character devices, unless the container is privileged, and the environment.
    pub fn into_parts(self) -> (Vec<SpecNode>, Vec<String>) {
        let rules = self.linux.resources.and_then(|resources| resources.devices);
        let privileged = rules.iter().flatten().any(DeviceRule::opens_every_device);
        // A pod can put a block volume at any path.
        let nodes =
            self.linux.devices.into_iter().flatten().filter(|node| !privileged && node.kind == "c");
        (nodes.collect(), self.process.env.unwrap_or_default())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct IsulaContainer {
    config: Process,
    host_config: IsulaHostConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct IsulaHostConfig {
    devices: Option<Vec<IsulaDevice>>,
    #[serde(default)]
    privileged: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct IsulaDevice {
    path_in_container: PathBuf,
}

impl IsulaContainer {
    fn devices(self, variable: &str) -> Devices {
        let IsulaHostConfig { devices, privileged } = self.host_config;
        let nodes = devices.filter(|_| !privileged).into_iter().flatten();
        let environment = self.config.env.unwrap_or_default();
        Devices::new(nodes.map(|node| node.path_in_container), &environment, variable)
    }
}
