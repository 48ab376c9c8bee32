//! Tells the agent's pods from a node's others, and says why one does not run.

use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::ResourceExt;
use npu_agent_model::abridged;

const CHART_LABEL: &str = "npu-agent.io/agent";
/// The first release's pods have only this label.
const RELEASED_LABEL: (&str, &str) = ("app.kubernetes.io/name", "npu-agent");
const VENDOR_LABEL: (&str, &str) = ("name", "ascend-device-plugin-ds");
const CONTAINER: &str = "npu-agent";

pub struct AgentPod {
    pub namespace: String,
    pub name: String,
    pub container: String,
    /// It is from the vendor's manifest, and so may have the vendor's image or ours.
    pub from_vendor_manifest: bool,
    pub ready: bool,
    /// Why its container does not run. `None` if it does.
    pub stopped: Option<String>,
    deleting: bool,
}

impl AgentPod {
    /// The agent's pods, the likeliest to hold the node's state first.
    pub fn among(pods: &[Pod]) -> Vec<Self> {
        let mut agents: Vec<_> = pods.iter().filter_map(Self::of).collect();
        agents.sort_by_key(|agent| (!agent.ready, agent.deleting));
        agents
    }

    fn of(pod: &Pod) -> Option<Self> {
        let has =
            |(key, value): (&str, &str)| pod.labels().get(key).is_some_and(|own| own == value);
        let from_chart = pod.labels().contains_key(CHART_LABEL) || has(RELEASED_LABEL);
        let (spec, status) = (pod.spec.as_ref()?, pod.status.clone().unwrap_or_default());
        // Any tenant can put a label on a pod. Only a privileged one can mount the host's files.
        let mounts_host = spec.volumes.iter().flatten().any(|volume| volume.host_path.is_some());
        if !(from_chart || has(VENDOR_LABEL)) || !mounts_host {
            return None;
        }
        let named = spec.containers.iter().find(|container| container.name == CONTAINER);
        let container = named.or(spec.containers.first())?.name.clone();
        let own_status =
            status.container_statuses.iter().flatten().find(|own| own.name == container);
        let mut conditions = status.conditions.iter().flatten();
        let stopped = match own_status {
            Some(own_status) => why_stopped(own_status),
            None => status.message.or(status.phase).or(Some("it has not started".to_owned())),
        };
        Some(Self {
            namespace: pod.namespace()?,
            name: pod.name_any(),
            container,
            from_vendor_manifest: !from_chart,
            ready: conditions.any(|ready| ready.type_ == "Ready" && ready.status == "True"),
            stopped,
            deleting: pod.metadata.deletion_timestamp.is_some(),
        })
    }
}

fn why_stopped(container: &ContainerStatus) -> Option<String> {
    let state = container.state.clone().unwrap_or_default();
    if state.running.is_some() {
        return None;
    }
    let waiting = state.waiting.unwrap_or_default();
    let mut facts = Vec::from_iter(waiting.reason);
    match state.terminated.or_else(|| container.last_state.clone()?.terminated) {
        Some(exit) => {
            facts.push(format!("it last exited with code {}", exit.exit_code));
            facts.extend(exit.reason.filter(|reason| reason != "Error"));
            facts.extend(exit.message);
        }
        None => facts.extend(waiting.message),
    }
    Some(abridged(facts.join("; ").trim()))
}
