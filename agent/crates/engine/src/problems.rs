//! Problems that limit the agent without stopping it. `status` shows each until it is over.

use std::collections::BTreeMap;

use npu_agent_model::BackendKind;
use tokio::sync::watch;
use tracing::{info, warn};

/// The log's `topic` field is the `Debug` form of this, so the variants keep their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProblemKind {
    Policy,
    Store,
    LostState,
    Cdi,
    CordonAnnotation,
    JobFiles,
    MetricGroups,
    Takeover,
    /// The driver is not in the modes that the settings ask for.
    Modes,
    Switches,
    Bmc,
    HostLinks,
    Driver(BackendKind, DriverProblem),
    /// One kind of request to the API server, such as `watch pods`.
    Api(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DriverProblem {
    Slow,
    Events,
    Controllers,
    Rescan,
    Readings,
}

pub fn events_off(why: &npu_hal::Error) -> String {
    format!("fault events are off, so faults are found by polling alone: {why}")
}

pub(crate) type ProblemTexts = BTreeMap<ProblemKind, String>;

/// Gives each task a reporter for its own kind of problem.
#[derive(Clone, Default)]
pub struct Problems(watch::Sender<ProblemTexts>);

impl Problems {
    pub fn reporter(&self, kind: ProblemKind) -> ProblemReporter {
        ProblemReporter { kind, texts: self.0.clone() }
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<ProblemTexts> {
        self.0.subscribe()
    }
}

/// Can set and clear one kind of problem, and no other.
#[derive(Clone)]
pub struct ProblemReporter {
    kind: ProblemKind,
    texts: watch::Sender<ProblemTexts>,
}

impl ProblemReporter {
    /// Records the problem, or with `None` its end. Only a change is logged.
    pub fn report(&self, problem: Option<String>) {
        self.texts.send_if_modified(|texts| {
            if texts.get(&self.kind) == problem.as_ref() {
                return false;
            }
            match problem {
                Some(why) => {
                    warn!(topic = ?self.kind, why, "problem");
                    texts.insert(self.kind, why);
                }
                None => {
                    info!(topic = ?self.kind, "problem over");
                    texts.remove(&self.kind);
                }
            }
            true
        });
    }
}
