//! What `container-recovery` stores.

use std::collections::BTreeMap;
use std::path::PathBuf;

use npu_agent_model::{ContainerKey, Moment, RuntimeKind, TaskStreams};
use npu_hal::DeviceId;
use serde::{Deserialize, Serialize};

use crate::values::Timestamp;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Containers {
    pub round: Option<Round>,
    /// In the order in which they are to be started.
    pub tracked: Vec<Container>,
}

impl Containers {
    pub fn is_empty(&self) -> bool {
        self.round.is_none() && self.tracked.is_empty()
    }

    pub(crate) fn rebooted(&mut self) {
        self.round = None;
        for container in &mut self.tracked {
            container.rebooted = true;
        }
    }
}

/// One attempt to empty a reset group and have it reset.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub target: DeviceId,
    pub group: Vec<DeviceId>,
    pub since: Moment,
    /// The target's count of failed resets when the round began.
    pub failures_before: u32,
    /// A container has been told to stop.
    pub has_stopped_any: bool,
    /// A reset of the group has begun since all its containers stopped.
    pub reset_began: bool,
}

/// What names the container has no defaults, so a damaged entry is dropped whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Container {
    pub key: Key,
    /// The run that is to be stopped, or has been.
    pub run: String,
    pub step: Step,
    /// When the agent decided to stop it.
    pub since: Timestamp,
    /// Its chips. Each has the kinds of reason that already withheld it while the container ran,
    /// and that therefore do not keep the container from starting.
    pub chips: BTreeMap<DeviceId, Vec<String>>,
    #[serde(default)]
    pub name: String,
    /// It has a chip that needs the reset, and not only another chip of the group.
    #[serde(default)]
    pub on_faulty_chip: bool,
    #[serde(default)]
    pub has_restart_policy: bool,
    /// The host has rebooted since it was tracked.
    #[serde(default)]
    pub rebooted: bool,
    #[serde(default)]
    pub streams: Streams,
    /// The attempts at the present step.
    #[serde(default)]
    pub attempts: u32,
    #[serde(default)]
    pub not_before: Option<Moment>,
    #[serde(default)]
    pub last_error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    /// It has not been told to stop.
    Planned,
    /// It may have been told to stop. If it ends between these wall-clock times, that is why.
    Stopping {
        from_unix_ms: u64,
        until: Timestamp,
    },
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    runtime: Runtime,
    socket: PathBuf,
    namespace: String,
    id: String,
    created: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Runtime {
    Docker,
    Containerd,
}

impl From<ContainerKey> for Key {
    fn from(ContainerKey { runtime, socket, namespace, id, created }: ContainerKey) -> Self {
        let runtime = match runtime {
            RuntimeKind::Docker => Runtime::Docker,
            RuntimeKind::Containerd => Runtime::Containerd,
        };
        Self { runtime, socket, namespace, id, created }
    }
}

impl From<Key> for ContainerKey {
    fn from(Key { runtime, socket, namespace, id, created }: Key) -> Self {
        let runtime = match runtime {
            Runtime::Docker => RuntimeKind::Docker,
            Runtime::Containerd => RuntimeKind::Containerd,
        };
        Self { runtime, socket, namespace, id, created }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Streams {
    stdin: String,
    stdout: String,
    stderr: String,
    terminal: bool,
}

impl From<TaskStreams> for Streams {
    fn from(TaskStreams { stdin, stdout, stderr, terminal }: TaskStreams) -> Self {
        Self { stdin, stdout, stderr, terminal }
    }
}

impl From<Streams> for TaskStreams {
    fn from(Streams { stdin, stdout, stderr, terminal }: Streams) -> Self {
        Self { stdin, stdout, stderr, terminal }
    }
}
