//! How often a chip may be reset.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::policy::HOUR;
use super::{Moment, Timing};

const RESETS_PER_WINDOW: usize = 3;
const WINDOW: Duration = HOUR.saturating_mul(6);
const FAILURES_TO_GIVE_UP: u32 = 3;
/// The pause after a first reset, in idle periods. It doubles with each further one.
const FIRST_PAUSE: u32 = 5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Budget {
    /// The latest resets, oldest first.
    spent: Vec<Moment>,
    /// Since the chip was last well.
    failures: u32,
    last_failure: Option<String>,
    /// After an attempt that was called off.
    not_before: Option<Moment>,
}

impl Budget {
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
        (self.failures, self.last_failure) = (self.failures.saturating_add(1), Some(why));
    }

    pub fn age(&mut self, by: Duration) {
        self.spent.iter_mut().chain(&mut self.not_before).for_each(|at| *at = *at - by);
    }

    pub fn mended(&mut self) {
        (self.failures, self.last_failure) = (0, None);
    }

    pub fn exhausted(&self, now: Moment) -> bool {
        self.failures >= FAILURES_TO_GIVE_UP
            || self.spent.iter().filter(|at| now.since(**at) < WINDOW).count() >= RESETS_PER_WINDOW
    }

    /// Why there may be no reset now, and when there may, if ever.
    pub fn refusal(&self, timing: &Timing, now: Moment) -> Option<(String, Option<Moment>)> {
        let recent: Vec<_> = self.spent.iter().filter(|at| now.since(**at) < WINDOW).collect();
        let last =
            self.last_failure.as_ref().map_or("the chip was reset lately".to_owned(), |why| {
                format!("the last reset failed: {why}")
            });
        if self.failures >= FAILURES_TO_GIVE_UP {
            return Some((format!("gave up after {} resets; {last}", self.failures), None));
        }
        let paused = match recent[..] {
            [] => None,
            [first, ..] if recent.len() >= RESETS_PER_WINDOW => {
                Some((format!("{RESETS_PER_WINDOW} resets in 6h is the limit"), *first + WINDOW))
            }
            [.., latest] => {
                Some((last, *latest + timing.reset_idle * (FIRST_PAUSE << (recent.len() - 1))))
            }
        };
        let postponed =
            self.not_before.map(|at| ("the last attempt was called off".to_owned(), at));
        paused
            .into_iter()
            .chain(postponed)
            .find(|(_, until)| now < *until)
            .map(|(why, until)| (why, Some(until)))
    }
}
