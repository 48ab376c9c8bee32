//! What `container-recovery` is doing, in the status document.

use npu_agent_model::{ContainerKey, ContainersView, FinishedContainer, TrackedContainer};
use serde::{Deserialize, Serialize};

use super::table::columns;

/// What [container recovery](container-recovery.md) is doing, on a host without Kubernetes.
#[derive(Serialize, Deserialize)]
pub struct ContainerRecovery {
    /// Why the agent neither stops nor starts any container on this host, if that is so.
    pub refusal: Option<String>,
    /// The chips that need a reset, and for which no containers are stopped.
    pub blocked: Vec<Blocked>,
    /// The containers that the agent is dealing with, and then the latest that it has dealt with.
    pub containers: Vec<Container>,
}

/// A chip that needs a reset, and for which no containers are stopped.
#[derive(Serialize, Deserialize)]
pub struct Blocked {
    /// The chip's name.
    pub chip: String,
    /// Why no containers are stopped, in words.
    pub why: String,
}

/// A container that the agent chose to stop for a reset.
#[derive(Serialize, Deserialize)]
pub struct Container {
    /// The container's name.
    pub name: String,
    /// `docker` or `containerd`.
    pub runtime: String,
    /// Its namespace in containerd. Empty for Docker.
    pub namespace: String,
    /// The runtime's id for the container.
    pub id: String,
    /// `stopping` or `stopped`, and in the end `restarted`, `not_stopped`, `taken_over` (by someone
    /// else) or `left_stopped`.
    pub state: String,
    /// When the agent decided to stop it, or was done with it, in milliseconds of Unix time.
    pub since_unix_ms: u64,
    /// The container's chips. Empty once the agent is done with it.
    pub chips: Vec<String>,
    /// More about the state, in words.
    pub detail: Option<String>,
}

impl Container {
    fn new(key: &ContainerKey, name: &str, state: &str, since_unix_ms: u64) -> Self {
        Self {
            name: name.to_owned(),
            runtime: <&str>::from(key.runtime).to_owned(),
            namespace: key.namespace.clone(),
            id: key.id.clone(),
            state: state.to_owned(),
            since_unix_ms,
            chips: Vec::new(),
            detail: None,
        }
    }

    fn tracked(tracked: &TrackedContainer) -> Self {
        let TrackedContainer { key, name, chips, since, stopped, detail } = tracked;
        let state = if *stopped { "stopped" } else { "stopping" };
        Self {
            chips: chips.iter().map(ToString::to_string).collect(),
            detail: detail.clone(),
            ..Self::new(key, name, state, since.unix_ms)
        }
    }

    fn finished(FinishedContainer { key, name, outcome, why, at }: &FinishedContainer) -> Self {
        Self { detail: why.clone(), ..Self::new(key, name, outcome.into(), at.unix_ms) }
    }
}

impl ContainerRecovery {
    pub fn new(view: &ContainersView) -> Self {
        let blocked = view.blocked.iter();
        let is_tracked =
            |key: &ContainerKey| view.tracked.iter().any(|tracked| tracked.key == *key);
        let finished = view.finished.iter().filter(|finished| !is_tracked(&finished.key));
        let tracked = view.tracked.iter().map(Container::tracked);
        Self {
            refusal: view.refusal.clone(),
            blocked: blocked
                .map(|(chip, why)| Blocked { chip: chip.to_string(), why: why.clone() })
                .collect(),
            containers: tracked.chain(finished.map(Container::finished)).collect(),
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(refusal) = &self.refusal {
            lines.push(format!("No container is stopped or started: {refusal}"));
        }
        for Blocked { chip, why } in &self.blocked {
            if self.refusal.as_ref() != Some(why) {
                lines.push(format!("No containers are stopped for {chip}: {why}"));
            }
        }
        if !self.containers.is_empty() {
            let row = |it: &Container| {
                let detail = it.detail.clone().unwrap_or_default();
                [it.name.clone(), it.runtime.clone(), it.state.replace('_', " "), detail]
            };
            lines.extend(columns(
                ["CONTAINER", "RUNTIME", "RECOVERY", "DETAIL"],
                self.containers.iter().map(row),
            ));
        }
        if !lines.is_empty() {
            lines.insert(0, String::new());
        }
        lines
    }
}
