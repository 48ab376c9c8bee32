//! Reads the node and the pod just before an eviction.
//!
//! The core decides from watches, which can be a minute behind after an outage. An operator who has
//! paused the node or protected the pod in that time must not lose the pod.

use std::time::Duration;

use k8s_openapi::api::core::v1 as k8s;
use npu_agent_api::{describe, reduce_pod};
use npu_agent_model::{EVICT_ANNOTATION, Eviction, Pod};
use tokio::time::timeout;

use crate::context::{Context, find};
use crate::pause;

/// With the Eviction's own time limit, this stays within the time that the core waits for an answer.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// Why the pod must not be evicted yet, if there is a reason.
pub async fn objection(context: &Context, eviction: &Eviction) -> Option<String> {
    let (program, client) = (context.config.program, &context.client);
    let nodes = kube::Api::<k8s::Node>::all(client.clone());
    let pods = kube::Api::<k8s::Pod>::namespaced(client.clone(), &eviction.pod.namespace);
    let reads = async {
        tokio::try_join!(
            find(program, &nodes, &context.node_name),
            find(program, &pods, &eviction.pod.name)
        )
    };
    let (node, pod) = match timeout(READ_TIMEOUT, reads).await {
        Ok(Ok(found)) => found,
        Ok(Err(error)) => {
            return Some(format!("cannot read the node and the pod: {}", describe(&error)));
        }
        Err(_) => return Some("the API server did not answer in time".to_owned()),
    };
    if node.is_some_and(|node| pause::is_labelled(&node) == Some(true)) {
        return Some("the node has just been paused".to_owned());
    }
    // If the pod has gone or has another UID, the answer to the Eviction tells the core so.
    let (key, current) = reduce_pod(pod?);
    let watched = context.api.pods()?.get(&key).cloned()?;
    let is_outdated = current.uid == eviction.uid && !is_spared_alike(&watched, &current);
    is_outdated.then(|| "the pod has just been changed".to_owned())
}

/// Compares what can be edited in a running pod, and can spare it.
fn is_spared_alike(one: &Pod, other: &Pod) -> bool {
    one.annotations.get(EVICT_ANNOTATION) == other.annotations.get(EVICT_ANNOTATION)
        && one.volcano_reschedules == other.volcano_reschedules
        && one.controller == other.controller
}
