//! Whether the program that serves a node's chips is running, and if not, why.

use std::collections::BTreeMap;

use npu_agent_model::abridged;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::list::{Condition, Metadata};
use super::node::{NodeFacts, NodeState};

/// The pods of this chart, of the first release's chart, and of the vendor's DaemonSet.
pub const SELECTORS: [&str; 3] = [
    "npu-agent.io/agent",
    "app.kubernetes.io/name=npu-agent,!npu-agent.io/agent",
    "name=ascend-device-plugin-ds",
];
const VENDOR_LABEL: (&str, &str) = ("name", "ascend-device-plugin-ds");
const CRASH_LOOP: &str = "CrashLoopBackOff";

/// A part of `fleet --json`.
#[derive(Debug, Serialize)]
pub struct Agent {
    pub state: AgentState,
    /// The program is the vendor's plugin.
    pub vendor: bool,
    /// As `namespace/name`.
    pub pod: Option<String>,
    /// Explains every state but `Running`.
    pub why: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
pub enum AgentState {
    Running,
    Paused,
    NoPod,
    CrashLoop,
    NotReady,
    NoDriver,
    Unknown,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PodObject {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    volumes: Vec<Volume>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    host_path: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    message: Option<String>,
    conditions: Vec<Condition>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    ready: bool,
    restart_count: u32,
    state: ContainerState,
    last_state: ContainerState,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerState {
    waiting: Option<StateDetails>,
    terminated: Option<StateDetails>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StateDetails {
    reason: String,
    message: String,
    exit_code: i32,
}

/// Worst first. Where a node has several pods, the best one serves it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum PodState {
    /// It has not started, or is ending. The text continues a sentence about the pod.
    Stopped(String),
    Crashing(String),
    /// It runs, and fails its readiness probe.
    Unready,
    Ready,
}

pub struct AgentPod {
    name: String,
    state: PodState,
    /// The agent can run there too, in place of the vendor's image.
    pub in_vendors_daemon_set: bool,
}

/// The pod that serves each node.
#[derive(Default)]
pub struct AgentPods {
    by_node: BTreeMap<String, AgentPod>,
    /// Not every namespace could be read.
    pub incomplete: bool,
}

impl AgentPods {
    pub fn add(&mut self, pod: PodObject) {
        // Any user can give a pod the agent's labels, but few may mount the host's folders.
        if pod.spec.volumes.iter().all(|volume| volume.host_path.is_none()) {
            return;
        }
        let Metadata { namespace, name, labels, .. } = &pod.metadata;
        let found = AgentPod {
            name: format!("{namespace}/{name}"),
            state: pod.state(),
            in_vendors_daemon_set: labels
                .get(VENDOR_LABEL.0)
                .is_some_and(|value| value == VENDOR_LABEL.1),
        };
        if self.on(&pod.spec.node_name).is_none_or(|known| known.rank() < found.rank()) {
            self.by_node.insert(pod.spec.node_name, found);
        }
    }

    pub fn on(&self, node: &str) -> Option<&AgentPod> {
        self.by_node.get(node)
    }
}

impl AgentPod {
    fn rank(&self) -> (&PodState, bool) {
        (&self.state, !self.in_vendors_daemon_set)
    }

    pub fn is_ready(&self) -> bool {
        self.state == PodState::Ready
    }
}

impl PodObject {
    fn state(&self) -> PodState {
        let Status { phase, message, conditions, container_statuses } = &self.status;
        if self.metadata.deletion_timestamp.is_some() {
            return PodState::Stopped("is being deleted".to_owned());
        }
        if conditions.iter().any(|found| found.kind == "Ready" && found.status == "True") {
            return PodState::Ready;
        }
        let mut unready = container_statuses.iter().filter(|container| !container.ready);
        let has_ended = phase == "Failed" || phase == "Succeeded";
        match unready.find_map(ContainerStatus::trouble) {
            Some(trouble) if !has_ended => trouble,
            _ if phase == "Running" => PodState::Unready,
            _ => {
                let message = message.as_deref().unwrap_or_default();
                PodState::Stopped(with_message(format!("is {phase}"), message))
            }
        }
    }
}

impl ContainerStatus {
    /// `None` if the container is running.
    fn trouble(&self) -> Option<PodState> {
        let exit = match (&self.state.waiting, &self.state.terminated) {
            (Some(waiting), _) if waiting.reason == CRASH_LOOP => {
                self.last_state.terminated.as_ref()
            }
            (Some(waiting), _) => {
                let what = format!("is waiting ({})", waiting.reason);
                return Some(PodState::Stopped(with_message(what, &waiting.message)));
            }
            (None, Some(exit)) => Some(exit),
            (None, None) => return None,
        };
        let restarts = format!("keeps exiting (restarts: {})", self.restart_count);
        Some(PodState::Crashing(match exit {
            Some(StateDetails { reason, message, exit_code }) => {
                with_message(format!("{restarts}, last with code {exit_code} ({reason})"), message)
            }
            None => restarts,
        }))
    }
}

fn with_message(what: String, message: &str) -> String {
    match message.trim() {
        "" => what,
        message => format!("{what}: {}", abridged(message)),
    }
}

impl Agent {
    /// `serving` says that kubelet offers the node's chips, which shows that some program is alive
    /// even if its pod cannot be seen. It may be a service on the host.
    pub(super) fn of(node: &NodeFacts, pods: &AgentPods, serving: bool, vendor: bool) -> Self {
        let pod = pods.on(&node.name);
        let driver_error = node.summary.as_ref().and_then(|summary| summary.driver_error.as_ref());
        let alive = |otherwise: (AgentState, Option<String>)| match driver_error {
            _ if node.is_paused() => {
                (AgentState::Paused, Some("the node is paused for maintenance".to_owned()))
            }
            Some(why) => (AgentState::NoDriver, Some(format!("the driver does not load: {why}"))),
            None => otherwise,
        };
        let (state, why) = match pod.map(|pod| (&pod.name, &pod.state)) {
            _ if node.state == NodeState::NotReady => {
                (AgentState::Unknown, Some("the node is not ready".to_owned()))
            }
            Some((_, PodState::Ready)) => alive((AgentState::Running, None)),
            Some((name, PodState::Unready)) => {
                let why = format!("pod {name} is not ready; `npu-agent doctor` in it says why");
                alive((AgentState::NotReady, Some(why)))
            }
            Some((name, PodState::Crashing(what))) => {
                (AgentState::CrashLoop, Some(format!("pod {name} {what}")))
            }
            Some((name, PodState::Stopped(what))) => {
                (AgentState::NotReady, Some(format!("pod {name} {what}")))
            }
            None if serving => alive((AgentState::Running, None)),
            None if pods.incomplete && node.is_paused() => alive((AgentState::Paused, None)),
            None if pods.incomplete => {
                let why = "the node offers no chip, and its agent's pod cannot be read";
                (AgentState::Unknown, Some(why.to_owned()))
            }
            None => {
                (AgentState::NoPod, Some("no agent or device plugin has a pod here".to_owned()))
            }
        };
        Self { state, vendor, pod: pod.map(|pod| pod.name.clone()), why }
    }

    /// Whether the program is known to be keeping the node's objects up to date.
    pub(super) fn is_reporting(&self) -> bool {
        matches!(self.state, AgentState::Running | AgentState::Paused | AgentState::NoDriver)
    }
}
