//! The devices that pods ask for and nodes offer, counted as the scheduler counts them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Node, PodSpec};
use npu_agent_api::count_of;
use npu_agent_cluster::fleet::is_ascend_resource;

/// Counts, by resource.
pub type Requests = BTreeMap<String, u64>;

fn is_device(resource: &str) -> bool {
    resource.split_once('/').is_some_and(|(domain, _)| !domain.ends_with("kubernetes.io"))
}

fn limits(container: &Container) -> impl Iterator<Item = (&String, u64)> {
    let limits = container.resources.iter().flat_map(|resources| resources.limits.iter().flatten());
    let counted = limits.map(|(resource, quantity)| (resource, count_of(quantity)));
    counted.filter(|(resource, count)| is_device(resource) && *count > 0)
}

/// The most that the pod needs at any one time. An init container runs alone, but for the sidecars
/// that have started before it.
pub fn of(pod: &PodSpec) -> Requests {
    let (mut lasting, mut peak) = (Requests::new(), Requests::new());
    let init = pod.init_containers.iter().flatten();
    let init =
        init.map(|container| (container, container.restart_policy.as_deref() == Some("Always")));
    for (container, keeps_running) in init.chain(pod.containers.iter().map(|main| (main, true))) {
        for (resource, count) in limits(container) {
            let before = lasting.entry(resource.clone()).or_default();
            let during = before.saturating_add(count);
            if keeps_running {
                *before = during;
            }
            let most = peak.entry(resource.clone()).or_default();
            *most = during.max(*most);
        }
    }
    // A device beside Ascend chips, such as `rdma/hca`, is some other plugin's.
    if peak.keys().any(|resource| is_ascend_resource(resource)) {
        peak.retain(|resource, _| is_ascend_resource(resource));
    }
    peak
}

pub fn describe(requests: &Requests) -> String {
    let each: Vec<_> =
        requests.iter().map(|(resource, count)| format!("{count} {resource}")).collect();
    each.join(" and ")
}

/// The device resources that the node has or has had. Kubelet leaves a name there with a count of 0.
pub fn offered_by(node: &Node) -> impl Iterator<Item = &String> {
    let capacity = node.status.iter().flat_map(|status| status.capacity.iter().flatten());
    capacity.map(|(resource, _)| resource).filter(|resource| is_device(resource))
}

pub fn capacity(node: &Node, resource: &str) -> Option<u64> {
    node.status.as_ref()?.capacity.as_ref()?.get(resource).map(count_of)
}

pub fn allocatable(node: &Node, resource: &str) -> u64 {
    let all = node.status.as_ref().and_then(|status| status.allocatable.as_ref());
    all.and_then(|all| all.get(resource)).map_or(0, count_of)
}
