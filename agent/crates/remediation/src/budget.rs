//! How often a chip may be reset.

use std::time::Duration;

use npu_agent_model::{HOUR, Moment, Timing};
use npu_agent_state::remediation as stored;

use crate::hold_budget::HoldBudget;

const RESETS_PER_WINDOW: usize = 3;
const WINDOW: Duration = HOUR.saturating_mul(6);
const FAILURES_TO_GIVE_UP: u32 = 3;
/// The pause after a first reset, in `reset-idle` periods. It doubles with each further reset.
const FIRST_PAUSE: u32 = 5;

#[derive(Default)]
pub struct Budget {
    /// The latest resets, oldest first.
    spent: Vec<Moment>,
    /// The failed resets since the chip was last healthy.
    failures: u32,
    last_failure: Option<String>,
    /// Set after an attempt that was called off.
    not_before: Option<Moment>,
    pub holds: HoldBudget,
}

/// Why the budget allows no reset now.
pub struct Refusal {
    pub why: String,
    /// `None` if only an operator can start the next reset.
    pub until: Option<Moment>,
}

impl Budget {
    pub fn restore(stored: &stored::Budget) -> Self {
        let stored::Budget { spent, failures, last_failure, not_before, holds } = stored.clone();
        Self { spent, failures, last_failure, not_before, holds: HoldBudget::restore(holds) }
    }

    pub fn save(&self) -> stored::Budget {
        stored::Budget {
            spent: self.spent.clone(),
            failures: self.failures,
            last_failure: self.last_failure.clone(),
            not_before: self.not_before,
            holds: self.holds.save(),
        }
    }

    pub fn spend(&mut self, now: Moment) {
        self.spent.push(now);
        self.spent.drain(..self.spent.len().saturating_sub(RESETS_PER_WINDOW));
    }

    pub fn refund(&mut self) {
        self.spent.pop();
    }

    pub fn postpone(&mut self, until: Moment) {
        self.not_before = Some(until);
    }

    pub fn failed(&mut self, why: String) {
        self.failures = self.failures.saturating_add(1);
        self.last_failure = Some(why);
    }

    pub fn has_failures(&self) -> bool {
        self.failures > 0
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn is_spent_after(&self, since: Moment) -> bool {
        self.spent.last().is_some_and(|latest| *latest > since)
    }

    pub fn clear_failures(&mut self) {
        self.failures = 0;
        self.last_failure = None;
    }

    fn recent(&self, now: Moment) -> Vec<Moment> {
        self.spent.iter().copied().filter(|at| now.since(*at) < WINDOW).collect()
    }

    pub fn is_exhausted(&self, now: Moment) -> bool {
        self.failures >= FAILURES_TO_GIVE_UP || self.recent(now).len() >= RESETS_PER_WINDOW
    }

    pub fn refusal(&self, timing: &Timing, now: Moment) -> Option<Refusal> {
        let last = match &self.last_failure {
            Some(why) => format!("the last reset failed: {why}"),
            None => "the chip was reset lately".to_owned(),
        };
        if self.failures >= FAILURES_TO_GIVE_UP {
            let why = format!("gave up after {} resets; {last}", self.failures);
            return Some(Refusal { why, until: None });
        }
        let recent = self.recent(now);
        let pause = match recent[..] {
            [] => None,
            [first, ..] if recent.len() >= RESETS_PER_WINDOW => {
                Some((format!("{RESETS_PER_WINDOW} resets in 6h is the limit"), first + WINDOW))
            }
            [.., latest] => {
                let idle_periods = FIRST_PAUSE << (recent.len() - 1);
                Some((last, latest + timing.reset_idle * idle_periods))
            }
        };
        let postponement =
            self.not_before.map(|until| ("the last attempt was called off".to_owned(), until));
        let (why, until) = pause.into_iter().chain(postponement).find(|(_, until)| now < *until)?;
        Some(Refusal { why, until: Some(until) })
    }
}
