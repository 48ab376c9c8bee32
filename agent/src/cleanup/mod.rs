//! Removes what the agent wrote. Every check comes before the first removal.

mod host;
mod objects;
mod resources;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use host::StateDirectory;
use npu_agent_api::Access;
use npu_agent_api::pod_resources::Lister;
use npu_agent_model::DRA_DRIVER;
use npu_kubelet::pod_resources::ContainerResources;
use objects::Objects;
use resources::is_our_resource;
use tokio::time::timeout;

use crate::config::Settings;

const ANSWER_LIMIT: Duration = Duration::from_secs(20);

/// What the checks found safe to remove.
struct Removable {
    state_directories: Vec<StateDirectory>,
    sockets: Vec<PathBuf>,
    objects: Option<Objects>,
}

/// Adds to `removed` as it goes, so that the caller can report it even after a failure.
pub async fn run(settings: &Settings, access: &Access, removed: &mut Vec<String>) -> Result<()> {
    let Removable { state_directories, sockets, objects } =
        check(settings, access).await.context("nothing was removed")?;
    if let Some(objects) = objects {
        ask("the API server", objects.remove(settings, removed)).await?;
    }
    host::remove(settings, sockets, state_directories, removed)
}

/// Fails if an agent, another plugin or a pod still needs what would be removed.
async fn check(settings: &Settings, access: &Access) -> Result<Removable> {
    let state_directories = host::lock_state_directories(settings)?;
    let sockets = host::dead_sockets(settings)?;
    let has_kubelet = settings.kubelet && settings.device_plugin_dir.exists();
    let socket = &settings.pod_resources_socket;
    ensure!(!has_kubelet || socket.exists(), "kubelet has no {}", socket.display());
    let mut pods = ask("kubelet", pods_with_chips(settings)).await?;
    let mut objects = None;
    if let Some(node) = &settings.node_name {
        let found = ask("the API server", Objects::find(node, settings, access)).await?;
        pods.extend(found.npu_pods.iter().cloned());
        objects = Some(found);
    }
    ensure!(pods.is_empty(), "pods still use NPUs here: {}", Vec::from_iter(pods).join(", "));
    for directory in &state_directories {
        directory.ensure_no_vnpus()?;
    }
    ensure!(
        !has_kubelet || objects.is_some(),
        "give node-name, or --kubelet=false to leave the cluster's objects as they are"
    );
    Ok(Removable { state_directories, sockets, objects })
}

/// Limits the time that a request takes, and names `server` in its error.
async fn ask<T>(server: &str, request: impl Future<Output = Result<T>>) -> Result<T> {
    let answered = timeout(ANSWER_LIMIT, request).await;
    answered.with_context(|| format!("{server} gives no answer"))?.context(server.to_owned())
}

/// The pods that kubelet has given chips. A host without the pod-resources socket has none.
async fn pods_with_chips(settings: &Settings) -> Result<BTreeSet<String>> {
    let socket = &settings.pod_resources_socket;
    if !socket.try_exists()? {
        return Ok(BTreeSet::new());
    }
    let mut pods = Lister::new(socket.clone()).call().await?;
    pods.retain(|pod| pod.containers.iter().any(|container| has_chips(container, settings)));
    Ok(pods.iter().map(|pod| format!("{}/{}", pod.namespace, pod.name)).collect())
}

fn has_chips(container: &ContainerResources, settings: &Settings) -> bool {
    let mut claimed = container.dynamic_resources.iter().flat_map(|claim| &claim.claim_resources);
    container.devices.iter().any(|devices| is_our_resource(&devices.resource_name, settings))
        || claimed.any(|device| device.driver_name == DRA_DRIVER)
}
