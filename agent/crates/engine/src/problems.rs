//! Problems that limit the agent without stopping it. `status` shows each until it is over.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use npu_agent_model::BackendKind;
use tokio::sync::watch;
use tracing::{info, warn};

/// The log's `topic` field is the `Debug` form of this, so the variants keep their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProblemKind {
    Policy,
    /// A policy document is in force, but parts of it have no effect.
    PolicyWarnings,
    /// The settings have been edited, and the change takes a restart.
    Restart,
    Store,
    LostState,
    History,
    Cdi,
    CordonAnnotation,
    PausedLabel,
    Events,
    JobFiles,
    MetricGroups,
    Takeover,
    /// The driver is not in the modes that the settings ask for.
    Modes,
    Switches,
    Bmc,
    HostLinks,
    /// The container runtime is needed for pod labels, and does not give them.
    Runtime,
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

/// The number of the source that all of a kind's plain reporters share.
const SHARED_SOURCE: u64 = 0;

/// The problems in force, by kind and by the number of their source.
#[derive(Default)]
pub struct ProblemTexts(BTreeMap<(ProblemKind, u64), String>);

impl ProblemTexts {
    pub fn kinds(&self) -> BTreeSet<ProblemKind> {
        self.0.keys().map(|(kind, _)| *kind).collect()
    }

    /// Sources of one kind that say the same, as in an outage of the API server, give one line.
    pub fn lines(&self) -> Vec<String> {
        let distinct: BTreeSet<_> = self.0.iter().map(|((kind, _), text)| (kind, text)).collect();
        distinct.into_iter().map(|(_, text)| text.clone()).collect()
    }

    fn of_kind(&self, kind: ProblemKind) -> impl Iterator<Item = &String> {
        self.0.range((kind, u64::MIN)..=(kind, u64::MAX)).map(|(_, text)| text)
    }

    /// Logs a text that is new for its kind, and the end of a kind's last problem. Returns whether
    /// anything has changed.
    fn set(&mut self, kind: ProblemKind, source: u64, problem: Option<String>) -> bool {
        if self.0.get(&(kind, source)) == problem.as_ref() {
            return false;
        }
        match problem {
            Some(why) => {
                if !self.of_kind(kind).any(|text| *text == why) {
                    warn!(topic = ?kind, why, "problem");
                }
                self.0.insert((kind, source), why);
            }
            None => {
                self.0.remove(&(kind, source));
                if self.of_kind(kind).next().is_none() {
                    info!(topic = ?kind, "problem over");
                }
            }
        }
        true
    }
}

/// Gives each task a reporter for its own kind of problem.
#[derive(Clone, Default)]
pub struct Problems {
    texts: watch::Sender<ProblemTexts>,
    last_source: Arc<AtomicU64>,
}

impl Problems {
    /// For a kind that has one source, which lasts as long as the agent. All such reporters of a
    /// kind set the same problem, and it outlives them.
    pub fn reporter(&self, kind: ProblemKind) -> ProblemReporter {
        ProblemReporter { kind, source: SHARED_SOURCE, texts: self.texts.clone() }
    }

    /// For one of several sources of a kind, such as a job or a watch, or for a source that can go
    /// away. No other reporter can clear its problem, which ends when it is dropped.
    pub fn scoped(&self, kind: ProblemKind) -> ScopedReporter {
        let source = self.last_source.fetch_add(1, Ordering::Relaxed) + 1;
        ScopedReporter(ProblemReporter { kind, source, texts: self.texts.clone() })
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<ProblemTexts> {
        self.texts.subscribe()
    }
}

/// Can set and clear one kind of problem, and no other.
#[derive(Clone)]
pub struct ProblemReporter {
    kind: ProblemKind,
    source: u64,
    texts: watch::Sender<ProblemTexts>,
}

impl ProblemReporter {
    /// Records the problem, or with `None` its end. Only a change is logged.
    pub fn report(&self, problem: Option<String>) {
        self.texts.send_if_modified(|texts| texts.set(self.kind, self.source, problem));
    }
}

/// See [`Problems::scoped`].
pub struct ScopedReporter(ProblemReporter);

impl ScopedReporter {
    /// Records the problem, or with `None` its end. Only a change is logged.
    pub fn report(&self, problem: Option<String>) {
        self.0.report(problem);
    }
}

impl Drop for ScopedReporter {
    fn drop(&mut self) {
        self.report(None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_ends_its_own_problem_and_no_other() {
        let problems = Problems::default();
        let texts = problems.subscribe();
        let [first, second, third] = [(); 3].map(|()| problems.scoped(ProblemKind::JobFiles));
        first.report(Some("disk full".to_owned()));
        second.report(Some("disk full".to_owned()));
        third.report(Some("read-only".to_owned()));
        assert_eq!(texts.borrow().lines(), ["disk full", "read-only"]);

        first.report(None);
        problems.reporter(ProblemKind::JobFiles).report(None);
        assert_eq!(texts.borrow().lines(), ["disk full", "read-only"]);
        drop(second);
        assert_eq!(texts.borrow().lines(), ["read-only"]);
        drop(third);
        assert!(texts.borrow().kinds().is_empty());
    }
}
