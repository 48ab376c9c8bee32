//! What `container-recovery` is doing, in the status document.

use npu_agent_model::{ContainerKey, ContainersView, FinishedContainer, TrackedContainer};
use serde::{Deserialize, Serialize};

use super::table::columns;

#[derive(Serialize, Deserialize)]
pub struct ContainerRecovery {
    /// Why the agent neither stops nor starts any container on this host.
    pub refusal: Option<String>,
    pub blocked: Vec<Blocked>,
    /// Those that the agent is dealing with, and then the latest that it has dealt with.
    pub containers: Vec<Container>,
}

/// A chip that needs a reset, for which no containers are stopped.
#[derive(Serialize, Deserialize)]
pub struct Blocked {
    pub chip: String,
    pub why: String,
}

#[derive(Serialize, Deserialize)]
pub struct Container {
    pub name: String,
    pub runtime: String,
    pub namespace: String,
    pub id: String,
    /// `stopping`, `stopped`, or what has become of it.
    pub state: String,
    /// When the agent decided to stop it, or was done with it.
    pub since_unix_ms: u64,
    /// Empty once the agent is done with it.
    pub chips: Vec<String>,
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
