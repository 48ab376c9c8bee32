//! Reduces the API server's Pod to the little that the agent keeps of it.

use std::sync::Arc;

use k8s_openapi::api::core::v1 as k8s;
use npu_agent_model::{
    CHIPS_HEALTHY, EVICT_ANNOTATION, GateCondition, PREDICATE_TIME, Pod, PodName, ResourceRequest,
};

use crate::pod_replacement;

/// The labels that name a pod's job, in the order in which the vendor's plugin tries them.
const JOB_LABELS: [&str; 3] =
    ["volcano.sh/job-name", "training.kubeflow.org/job-name", "deploy-name"];

/// Whether the agent reads or writes an annotation.
fn is_used(key: &str) -> bool {
    key.starts_with("huawei.com/")
        || key.starts_with("ascend.kubectl.kubernetes.io/")
        || key == PREDICATE_TIME
        || key == EVICT_ANNOTATION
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

/// Kubelet reports the containers' exit first, and the pod's last phase once its sandbox is gone.
fn containers_have_exited(spec: &k8s::PodSpec, status: &k8s::PodStatus) -> bool {
    let has_exited_for_good = |container: &k8s::ContainerStatus| {
        let exit = container.state.as_ref().and_then(|state| state.terminated.as_ref());
        exit.is_some_and(|exit| match spec.restart_policy.as_deref() {
            Some("Never") => true,
            Some("OnFailure") => exit.exit_code == 0,
            _ => false,
        })
    };
    let containers = status.container_statuses.as_deref().unwrap_or_default();
    !containers.is_empty() && containers.iter().all(has_exited_for_good)
}

fn readiness_gate(spec: &k8s::PodSpec, status: &k8s::PodStatus) -> Option<GateCondition> {
    spec.readiness_gates.iter().flatten().find(|gate| gate.condition_type == CHIPS_HEALTHY)?;
    let mut conditions = status.conditions.iter().flatten();
    let condition = conditions.find(|condition| condition.type_ == CHIPS_HEALTHY);
    Some(match condition.map(|condition| condition.status.as_str()) {
        Some("True") => GateCondition::True,
        Some("False") => GateCondition::False,
        _ => GateCondition::Unset,
    })
}

pub fn reduce_pod(pod: k8s::Pod) -> (PodName, Arc<Pod>) {
    let k8s::Pod { metadata, spec, status } = pod;
    let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
    let exited = containers_have_exited(&spec, &status);
    let readiness_gate = readiness_gate(&spec, &status);
    let controller = pod_replacement::controller(&metadata).map(|owner| owner.kind.clone());
    let is_static = pod_replacement::is_static(&metadata);
    let critical = pod_replacement::is_critical(&spec);
    let volcano_reschedules = pod_replacement::volcano_reschedules(&metadata, &spec);
    let named_claims = pod_replacement::named_claims(&spec);
    let has_claims = spec.resource_claims.iter().flatten().next().is_some()
        || status.extended_resource_claim_status.is_some();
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
        exited,
        deleting: metadata.deletion_timestamp.is_some(),
        controller,
        is_static,
        critical,
        volcano_reschedules,
        has_claims,
        named_claims,
        readiness_gate,
    };
    (name, Arc::new(pod))
}
