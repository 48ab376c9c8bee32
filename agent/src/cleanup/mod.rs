//! Removes what the agent wrote. Every check comes before the first removal.

mod host;
mod objects;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use objects::Objects;
use tokio::time::timeout;

use crate::config::Settings;
use crate::dra;
use crate::kubelet::pod_resources::Lister;
use npu_agent_engine::store::Leftovers;

const VENDOR: &str = "huawei.com/";
/// The names of our resources after the vendor's prefix, which also begin our sockets' names.
const KINDS: [&str; 4] = ["Ascend310", "Ascend310P", "Ascend910", "npu"];
const ANSWER_LIMIT: Duration = Duration::from_secs(20);

/// Adds to `removed` as it goes, so that a failure half way can still be accounted for.
pub async fn run(settings: &Settings, removed: &mut Vec<String>) -> Result<()> {
    let checked = async {
        // Their locks also keep an agent from starting meanwhile.
        let mut state = Vec::new();
        for folder in BTreeSet::from([settings.state_dir.clone(), settings.drop_in_dir()]) {
            state.extend(Leftovers::claim(&folder)?.map(|lock| (folder, lock)));
        }
        let sockets = host::dead_sockets(settings)?;
        let under_kubelet = settings.kubelet && settings.device_plugin_dir.exists();
        let socket = &settings.pod_resources_socket;
        ensure!(!under_kubelet || socket.exists(), "kubelet has no {}", socket.display());
        let mut pods = answer("kubelet", holders(socket, settings)).await?;
        let mut objects = None;
        if let Some(node) = &settings.node_name {
            let found = answer("the API server", Objects::find(node, settings)).await?;
            pods.extend(found.npu_pods.iter().cloned());
            objects = Some(found);
        }
        ensure!(pods.is_empty(), "pods still use NPUs here: {}", Vec::from_iter(pods).join(", "));
        state.iter().try_for_each(|(folder, _)| host::has_no_vnpus(folder))?;
        ensure!(
            !under_kubelet || objects.is_some(),
            "give node-name, or --kubelet=false to leave the cluster's objects as they are"
        );
        Ok((state, sockets, objects))
    };
    let (state, sockets, objects) = checked.await.context("nothing was removed")?;
    if let Some(objects) = objects {
        answer("the API server", objects.remove(settings, removed)).await?;
    }
    host::remove(settings, sockets, state, removed)
}

async fn answer<T>(who: &str, request: impl Future<Output = Result<T>>) -> Result<T> {
    let answered = timeout(ANSWER_LIMIT, request).await;
    answered.with_context(|| format!("{who} gives no answer"))?.context(who.to_owned())
}

/// Whole chips, and the vNPUs, cores and cards that are named after them.
fn is_kind(name: &str) -> bool {
    name.split('-').next().is_some_and(|kind| KINDS.contains(&kind))
}

fn is_ours(resource: &str, settings: &Settings) -> bool {
    resource.strip_prefix(VENDOR).is_some_and(is_kind)
        || settings.pci.iter().any(|rule| rule.resource == resource)
}

/// The pods that kubelet has given chips. A host without its socket has none.
async fn holders(socket: &Path, settings: &Settings) -> Result<BTreeSet<String>> {
    if !socket.try_exists()? {
        return Ok(BTreeSet::new());
    }
    let mut pods = Lister::new(socket.to_owned()).call().await?;
    pods.retain(|pod| {
        let claims = pod.containers.iter().flat_map(|it| &it.dynamic_resources);
        pod.containers
            .iter()
            .flat_map(|it| &it.devices)
            .any(|it| is_ours(&it.resource_name, settings))
            || claims.flat_map(|it| &it.claim_resources).any(|it| it.driver_name == dra::DRIVER)
    });
    Ok(pods.iter().map(|pod| format!("{}/{}", pod.namespace, pod.name)).collect())
}
