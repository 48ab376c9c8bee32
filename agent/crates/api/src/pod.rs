//! Reduces the API server's Pod to the little that the agent keeps of it.

use std::sync::Arc;

use k8s_openapi::api::core::v1 as k8s;
use npu_agent_model::{PREDICATE_TIME, Pod, PodName, ResourceRequest};

/// The labels that name a pod's job, in the order in which the vendor's plugin tries them.
const JOB_LABELS: [&str; 3] =
    ["volcano.sh/job-name", "training.kubeflow.org/job-name", "deploy-name"];

/// Whether the agent reads or writes an annotation.
fn is_used(key: &str) -> bool {
    key.starts_with("huawei.com/")
        || key.starts_with("ascend.kubectl.kubernetes.io/")
        || key == PREDICATE_TIME
}

fn extended_requests(container: k8s::Container, listed: bool) -> Vec<ResourceRequest> {
    let limits = container.resources.and_then(|resources| resources.limits).unwrap_or_default();
    let mut requests = Vec::new();
    for (resource, quantity) in limits {
        let count = quantity.0.parse().unwrap_or(0);
        if resource.contains('/') && count > 0 {
            let container = container.name.clone();
            requests.push(ResourceRequest { container, resource, count, listed });
        }
    }
    requests
}

pub fn reduce_pod(pod: k8s::Pod) -> (PodName, Arc<Pod>) {
    let k8s::Pod { metadata, spec, status } = pod;
    let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
    let mut requests = Vec::new();
    for container in spec.init_containers.unwrap_or_default() {
        let is_sidecar = container.restart_policy.as_deref() == Some("Always");
        requests.extend(extended_requests(container, is_sidecar));
    }
    for container in spec.containers {
        requests.extend(extended_requests(container, true));
    }
    let mut annotations = metadata.annotations.unwrap_or_default();
    annotations.retain(|key, _| is_used(key));
    let labels = metadata.labels.unwrap_or_default();
    let name = PodName {
        namespace: metadata.namespace.unwrap_or_default(),
        name: metadata.name.unwrap_or_default(),
    };
    let pod = Pod {
        name: name.clone(),
        uid: metadata.uid.unwrap_or_default(),
        annotations,
        job: JOB_LABELS.iter().find_map(|key| labels.get(*key).cloned()),
        requests,
        host_ip: status.host_ip.unwrap_or_default(),
        started: status.start_time.is_some(),
        pending: status.phase.as_deref().is_none_or(|phase| phase == "Pending"),
        finished: matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")),
        deleting: metadata.deletion_timestamp.is_some(),
    };
    (name, Arc::new(pod))
}
