//! Whether one chip needs a test, and how its tests have gone.

use std::sync::Arc;
use std::time::Duration;

use npu_agent_model::{Moment, TestOutcome, TestResult, Timestamp, Timing};
use npu_agent_state::acceptance as stored;

/// The wait after an inconclusive test grows by this factor, at most this many times.
const RETRY_FACTOR: u32 = 4;
const RETRY_STEPS: u32 = 4;
/// After this many tests with a fault, a chip is tested only on request. Each such fault can have
/// its whole group emptied and reset, which calls for the next test, and so on without end.
const MAX_TESTS_WITH_FAULTS: u32 = 2;

/// What has happened to a chip that makes a test necessary.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Fault,
    Separation,
    Reset,
    /// The chip is new in its slot.
    Arrival,
}

#[derive(Clone, Copy)]
pub struct Need {
    pub since: Timestamp,
    pub after: Occasion,
}

#[derive(Default)]
pub struct TestRecord {
    /// The chip is withheld until a test passes.
    pub needed: Option<Need>,
    /// Since when an operator has waited for a test. The chip is withheld until one ends.
    pub requested: Option<Timestamp>,
    /// When it failed a test, unless it has passed one or been released since.
    pub failed: Option<Timestamp>,
    /// The number of inconclusive tests in a row.
    pub inconclusive: u32,
    /// In how many of them the chip had a fault that makes work leave.
    pub tests_with_faults: u32,
    /// No automatic test starts before this.
    pub not_before: Option<Moment>,
    /// A test has begun and has no outcome yet.
    pub under_way: bool,
    pub last: Option<Arc<TestResult>>,
}

impl TestRecord {
    pub fn need(&mut self, after: Occasion, now: Timestamp) {
        let need = self.needed.get_or_insert(Need { since: now, after });
        if after == Occasion::Separation {
            need.after = after;
        }
        // The reset may have cured whatever made the last test inconclusive.
        if after == Occasion::Reset {
            self.not_before = None;
        }
    }

    /// Since when the chip has waited for a test. A chip that has failed one is tested again only on
    /// request, since a marginal chip would pass sooner or later.
    pub fn waiting_since(&self) -> Option<Timestamp> {
        let automatic = self.needed.filter(|_| self.failed.is_none());
        self.requested.or(automatic.map(|need| need.since))
    }

    pub fn withholds(&self) -> bool {
        self.needed.is_some() || self.requested.is_some() || self.failed.is_some()
    }

    pub fn has_faults_in_each_test(&self) -> bool {
        self.tests_with_faults >= MAX_TESTS_WITH_FAULTS
    }

    /// Forgets that a test is needed. A failure stays.
    pub fn stop_waiting(&mut self) {
        self.needed = None;
        self.requested = None;
        self.inconclusive = 0;
        self.tests_with_faults = 0;
        self.not_before = None;
    }

    /// The wait after the latest inconclusive test.
    pub fn retry_delay(&self, timing: &Timing) -> Duration {
        let steps = self.inconclusive.saturating_sub(1).min(RETRY_STEPS);
        timing.intervals().test_retry * RETRY_FACTOR.pow(steps)
    }

    /// `postponed` says that the test gave way to something else, and can start again after it.
    pub fn conclude(&mut self, result: Arc<TestResult>, postponed: bool, timing: &Timing) {
        match result.outcome {
            TestOutcome::Passed => {
                self.stop_waiting();
                self.failed = None;
            }
            TestOutcome::Failed => {
                self.stop_waiting();
                self.failed = Some(result.ended);
            }
            TestOutcome::Inconclusive if postponed => {}
            TestOutcome::Inconclusive => {
                self.requested = None;
                if self.needed.is_some() {
                    self.inconclusive = self.inconclusive.saturating_add(1);
                    self.not_before = Some(result.ended.at + self.retry_delay(timing));
                }
            }
        }
        self.under_way = false;
        self.last = Some(result);
    }

    pub fn restore(stored: &stored::TestRecord) -> Self {
        let need = |stored::Need { since, after }| Need {
            since: since.into(),
            after: match after {
                stored::Occasion::Fault => Occasion::Fault,
                stored::Occasion::Separation => Occasion::Separation,
                stored::Occasion::Reset => Occasion::Reset,
                stored::Occasion::Arrival => Occasion::Arrival,
            },
        };
        Self {
            needed: stored.needed.map(need),
            requested: stored.requested.map(Into::into),
            failed: stored.failed.map(Into::into),
            inconclusive: stored.inconclusive,
            tests_with_faults: stored.tests_with_faults,
            not_before: stored.not_before,
            under_way: stored.under_way,
            last: stored.last.as_ref().map(|result| Arc::new(restore_result(result))),
        }
    }

    pub fn save(&self) -> stored::TestRecord {
        let need = |Need { since, after }| stored::Need {
            since: since.into(),
            after: match after {
                Occasion::Fault => stored::Occasion::Fault,
                Occasion::Separation => stored::Occasion::Separation,
                Occasion::Reset => stored::Occasion::Reset,
                Occasion::Arrival => stored::Occasion::Arrival,
            },
        };
        stored::TestRecord {
            needed: self.needed.map(need),
            requested: self.requested.map(Into::into),
            failed: self.failed.map(Into::into),
            inconclusive: self.inconclusive,
            tests_with_faults: self.tests_with_faults,
            not_before: self.not_before,
            under_way: self.under_way,
            last: self.last.as_deref().map(save_result),
        }
    }
}

fn restore_result(stored: &stored::TestResult) -> TestResult {
    TestResult {
        outcome: match stored.outcome {
            stored::Outcome::Passed => TestOutcome::Passed,
            stored::Outcome::Failed => TestOutcome::Failed,
            stored::Outcome::Inconclusive => TestOutcome::Inconclusive,
        },
        summary: stored.summary.clone(),
        output: stored.output.clone(),
        ended: stored.ended.into(),
        duration: Duration::from_millis(stored.duration_ms),
    }
}

fn save_result(result: &TestResult) -> stored::TestResult {
    stored::TestResult {
        outcome: match result.outcome {
            TestOutcome::Passed => stored::Outcome::Passed,
            TestOutcome::Failed => stored::Outcome::Failed,
            TestOutcome::Inconclusive => stored::Outcome::Inconclusive,
        },
        summary: result.summary.clone(),
        output: result.output.clone(),
        ended: result.ended.into(),
        duration_ms: result.duration.as_millis().try_into().unwrap_or(u64::MAX),
    }
}
