//! What the agent's tasks record about their own work, for readiness and metrics.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use npu_agent_model::BackendKind;
use tokio::sync::watch;

use crate::shown::RuntimeHolder;

#[derive(Clone, Debug, PartialEq)]
pub enum Registration {
    /// Kubelet is watching the resource's list of devices.
    Registered,
    /// It is not, for this reason.
    Unregistered(String),
}

#[derive(Default)]
pub struct Counters {
    pub probe_restarts: AtomicU64,
    /// Kubelet's Allocate calls, each counted before it is answered.
    pub allocations: AtomicU64,
    pub split_placements: AtomicU64,
    pub api_writes: AtomicU64,
    pub api_errors: AtomicU64,
    /// As of the last attempt to start a probe. It is known even if the driver does not load.
    pub has_ascend_devices: AtomicBool,
}

#[derive(Clone, Default)]
pub struct TaskActivity {
    pub counters: Arc<Counters>,
    /// Has a receiver for each probe that reads alarms through the driver, until that has ended.
    pub alarm_probes: watch::Sender<()>,
    pub(crate) registrations: watch::Sender<BTreeMap<String, Registration>>,
    pub(crate) probe_pids: watch::Sender<BTreeMap<BackendKind, Option<u32>>>,
    pub(crate) runtime_holders: watch::Sender<Option<Vec<RuntimeHolder>>>,
}

impl TaskActivity {
    /// Returns whether the state of the resource has changed.
    pub fn set_registration(&self, resource: &str, state: Registration) -> bool {
        self.registrations.send_if_modified(|all| {
            let before = all.insert(resource.to_owned(), state.clone());
            before != Some(state)
        })
    }

    /// `None` while the container runtime is not asked, or does not answer.
    pub fn set_runtime_holders(&self, holders: Option<Vec<RuntimeHolder>>) {
        self.runtime_holders.send_replace(holders);
    }

    /// The process that serves a driver now, if any.
    pub fn set_probe_pid(&self, driver: BackendKind, pid: Option<u32>) {
        self.probe_pids.send_modify(|all| {
            all.insert(driver, pid);
        });
    }
}
