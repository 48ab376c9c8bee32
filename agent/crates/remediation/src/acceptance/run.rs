//! The steps of one test.
//!
//! ```text
//! Storing ─ on disk ─▶ Running ─ the program ends ─▶ Aftermath ─ the driver has reported ─▶ over
//!                         └─ interrupted ─▶ Stopping ─▶─┘
//! ```

use std::sync::Arc;

use npu_agent_model::{
    Moment, Observation, ProgramEnd, TestOrder, TestOutcome, TestResult, Timestamp, Timing,
};
use npu_hal::{Group, Health, LogicalId};

use super::readiness::Interruption;

pub struct Run {
    pub order: TestOrder,
    pub since: Timestamp,
    pub phase: Phase,
    /// The tested chip has left its slot, so the outcome belongs to no record there.
    pub orphaned: bool,
}

pub enum Phase {
    /// The start must be on disk, in the state of this revision. Otherwise a test that crashes the
    /// host would start again at once after each boot.
    Storing {
        revision: u64,
    },
    Running,
    Stopping(Interruption),
}

impl Run {
    pub fn has_processes(&self) -> bool {
        !matches!(self.phase, Phase::Storing { .. })
    }

    pub fn interruption(&self) -> Option<&Interruption> {
        match &self.phase {
            Phase::Stopping(interruption) => Some(interruption),
            _ => None,
        }
    }

    /// The status of a program that was told to stop does not count, since the stop or its cause
    /// may have produced it.
    pub fn result(&self, end: ProgramEnd, output: String, now: Timestamp) -> TestResult {
        let (outcome, summary) = match (self.interruption(), end) {
            (Some(Interruption { why, .. }), _) => {
                (TestOutcome::Inconclusive, format!("stopped, because {why}"))
            }
            (None, ProgramEnd::NoStatus(why)) => (TestOutcome::Inconclusive, why),
            (None, ProgramEnd::Exited(status)) => {
                let outcome = match status {
                    0 => TestOutcome::Passed,
                    1 => TestOutcome::Failed,
                    _ => TestOutcome::Inconclusive,
                };
                (outcome, format!("the program exited with {status}"))
            }
        };
        let duration = now.at.since(self.since.at);
        TestResult { outcome, summary, output: Arc::from(output), ended: now, duration }
    }
}

/// The time after a test in which the driver's reports may still be about the test.
pub struct Aftermath {
    /// A report that arrives earlier may have been made while the test ran.
    fresh_from: Moment,
    polled: bool,
    processes_listed: bool,
    pub since: Timestamp,
    pub logical: LogicalId,
    /// A pass counts only once it is known that the chip raised no fault up to the test's end.
    pub pass: Option<TestResult>,
}

impl Aftermath {
    pub fn new(run: &Run, timing: &Timing, now: Moment) -> Self {
        Self {
            fresh_from: now + timing.poll_interval,
            polled: false,
            processes_listed: false,
            since: run.since,
            logical: run.order.logical,
            pass: None,
        }
    }

    /// Whether a report that arrives now was made after the test.
    pub fn is_fresh(&self, now: Moment) -> bool {
        now >= self.fresh_from
    }

    pub fn observe(&mut self, observation: &Observation, now: Moment) {
        if !self.is_fresh(now) {
            return;
        }
        match observation {
            Observation::Health(_, Ok(Health::Present { alarm, codes })) => {
                self.polled |= alarm.is_none() || codes.is_ok();
            }
            Observation::Sample(_, Group::Processes, ..) => self.processes_listed = true,
            _ => {}
        }
    }

    pub fn may_list_test_processes(&self) -> bool {
        !self.processes_listed
    }

    pub fn is_polled(&self) -> bool {
        self.polled
    }

    /// Neither report is waited for without limit.
    pub fn is_over(&self, timing: &Timing, now: Moment) -> bool {
        let waited = now.since(self.fresh_from);
        (self.polled || waited > timing.slow_timeout())
            && (self.processes_listed || waited > timing.max_age(Group::Processes))
    }
}
