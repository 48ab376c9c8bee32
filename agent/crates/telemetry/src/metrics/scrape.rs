//! What one scrape reads. It is a copy, so that the engine never waits for a scrape.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use npu_agent_engine::{
    Counters, DerivedMetrics, NodeReader, ProblemKind, Registration, RuntimeHolder, ShownSnapshot,
};
use npu_agent_model::{BackendKind, ChipView, Fresh, Moment, Program, Readings, Snapshot, Timing};

pub struct Scrape {
    pub snapshot: Arc<Snapshot>,
    from_runtime: Vec<RuntimeHolder>,
    pub readings: Readings,
    pub derived: DerivedMetrics,
    pub ready: bool,
    problems: BTreeSet<ProblemKind>,
    /// By resource.
    pub registrations: BTreeMap<String, Registration>,
    pub probe_pids: BTreeMap<BackendKind, Option<u32>>,
    pub counters: Arc<Counters>,
    pub program: Program,
    pub timing: Timing,
    pub now: Moment,
    /// Since the Unix epoch.
    pub started: Duration,
}

impl Scrape {
    /// This runs on the thread that decides health, so it only copies.
    pub fn capture(reader: &NodeReader) -> Self {
        let ready = reader.not_ready().is_empty();
        let ShownSnapshot { snapshot, from_runtime, .. } = reader.shown();
        Self {
            snapshot,
            from_runtime,
            readings: reader.readings.borrow().clone(),
            derived: reader.derived.borrow().clone(),
            ready,
            problems: reader.problems.borrow().kinds(),
            registrations: reader.registrations.borrow().clone(),
            probe_pids: reader.probe_pids.borrow().clone(),
            counters: reader.counters.clone(),
            program: reader.program,
            timing: reader.current_timing(),
            now: reader.clock.now().at,
            started: reader.started,
        }
    }

    pub fn has_problem(&self, kind: ProblemKind) -> bool {
        self.problems.contains(&kind)
    }

    pub fn chips(&self) -> Vec<ScrapedChip<'_>> {
        let chips = self.snapshot.chips.iter().map(|view| ScrapedChip {
            view,
            fresh: self.readings.fresh(&view.device.id, &self.timing, self.now),
            from_runtime: self
                .from_runtime
                .iter()
                .filter(|holder| holder.chip == view.device.id)
                .collect(),
            physical_id: view.device.physical.to_string(),
        });
        chips.collect()
    }
}

pub struct ScrapedChip<'a> {
    pub view: &'a ChipView,
    pub fresh: Fresh<'a>,
    /// Those of its holders that the container runtime has named.
    pub from_runtime: Vec<&'a RuntimeHolder>,
    pub physical_id: String,
}

impl ScrapedChip<'_> {
    /// The labels that identify a chip in the agent's own metrics, followed by `extra`.
    pub fn labels<'a>(&'a self, extra: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
        let identity = [("chip", self.view.device.id.0.as_str()), ("id", &self.physical_id)];
        [&identity, extra].concat()
    }
}
