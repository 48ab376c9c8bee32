//! What the core and a container runtime's client tell each other for `container-recovery`.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use thiserror::Error;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum RuntimeKind {
    #[default]
    Docker,
    Containerd,
}

/// Names one container, and no later one that takes its place.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ContainerKey {
    pub runtime: RuntimeKind,
    /// The path on the host.
    pub socket: PathBuf,
    /// Empty for Docker.
    pub namespace: String,
    pub id: String,
    /// When it was created, in the runtime's own form. containerd lets an id be used again.
    pub created: String,
}

/// What a runtime says of one container.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostContainer {
    pub key: ContainerKey,
    /// As its operator knows it. It is short and printable.
    pub name: String,
    /// Also true while it is paused, or waits for its restart policy.
    pub running: bool,
    /// Differs each time the container is started. `None` if the runtime has no record of a run.
    pub run: Option<String>,
    /// When its last run ended, if the runtime knows.
    pub ended_unix_ms: Option<u64>,
    pub restart: RestartPolicy,
    /// How long it may take to end before it is killed.
    pub stop_grace: Duration,
    pub obstacle: Option<StopObstacle>,
    /// It belongs to a pod.
    pub kubernetes: bool,
    /// The host paths of the device nodes that it was given. Empty if it is privileged.
    pub nodes: Vec<PathBuf>,
    /// The chips that it asks the vendor's runtime for.
    pub numbers: Vec<RangeInclusive<u32>>,
    /// The CDI devices that it asks for, such as `huawei.com/Ascend910=all`.
    pub cdi_devices: Vec<String>,
    /// Its processes. Empty for Docker, whose processes are known by the id in their cgroup.
    pub pids: BTreeSet<u32>,
    pub streams: TaskStreams,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RestartPolicy {
    #[default]
    None,
    Active,
    /// The agent has switched it off in containerd, and starting the container switches it on again.
    Suspended,
    /// Someone else has told containerd to keep the container stopped.
    KeepStopped,
}

/// Why a container is never stopped. The text continues a sentence that begins with its name.
#[derive(Clone, Copy, Debug, PartialEq, Error)]
pub enum StopObstacle {
    #[error("would be removed if it were stopped (--rm)")]
    AutoRemove,
    #[error("is paused")]
    Paused,
    #[error("is managed by Docker Swarm")]
    Swarm,
    #[error("has a client attached, which may remove it when it ends")]
    Attached,
    #[error("is the agent's own")]
    Own,
}

/// The input and output of a containerd task. containerd forgets them when the task is deleted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TaskStreams {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub terminal: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainerListing {
    /// The running containers, oldest first, and those of the tracked ones that still exist.
    pub containers: Vec<HostContainer>,
    /// The sockets whose containers are all in `containers`.
    pub answered: BTreeSet<PathBuf>,
    /// Why the host may have further containers.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ContainerAction {
    Stop,
    Start,
}

/// Containers to stop all at once, or to start one after the other.
#[derive(Clone, Debug, PartialEq)]
pub struct ContainerOrders {
    /// Each batch has a new number, and is executed once.
    pub number: u64,
    pub action: ContainerAction,
    pub containers: Vec<ContainerOrder>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ContainerOrder {
    pub key: ContainerKey,
    /// The run to stop, or the one that was stopped.
    pub run: String,
    pub streams: TaskStreams,
}

impl ContainerOrder {
    /// Whether the container is still as the core saw it. A restart policy may have started a new run.
    pub fn may_stop(&self, now: &HostContainer) -> bool {
        let expected = now.run.as_ref() == Some(&self.run) || now.restart != RestartPolicy::None;
        now.key == self.key && now.running && now.obstacle.is_none() && expected
    }

    /// Whether nobody has started the container, or asked to keep it stopped, since it was stopped.
    pub fn may_start(&self, now: &HostContainer) -> bool {
        now.key == self.key && now.is_stopped_after(&self.run)
    }
}

impl HostContainer {
    /// Whether it is stopped, and nobody else is known to have acted on it since `run`.
    pub fn is_stopped_after(&self, run: &str) -> bool {
        !self.running
            && self.run.as_ref().is_none_or(|last| last == run)
            && self.restart != RestartPolicy::KeepStopped
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum OrderOutcome {
    Done,
    /// The container had changed, and was left alone.
    Skipped,
    /// The order may have had an effect all the same.
    Failed(String),
}

/// The client lists the containers after each batch, so the listing shows the batch's effect.
#[derive(Clone, Debug, Default)]
pub struct ContainerReport {
    /// The number of the batch that was executed, if any.
    pub batch: Option<u64>,
    pub outcomes: Vec<(ContainerKey, OrderOutcome)>,
    pub listing: ContainerListing,
}
