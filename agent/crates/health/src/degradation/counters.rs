//! Turns the chip's counters into counts of what happened lately.

use std::collections::VecDeque;
use std::time::Duration;

use npu_agent_model::{ErrorLimit, Moment, format_duration};
use npu_hal::{Group, Quantity, Sample};

use crate::detector::Context;

/// No limit in the policy asks for more entries than this.
const MAX_ENTRIES: usize = 100;

/// The last values of some counters of [`Group::LinkHealth`].
#[derive(Default)]
pub struct Counters {
    values: Vec<(Quantity, f64)>,
    read_at: Moment,
}

impl Counters {
    /// The wanted counters that have grown since the last reading, and by how much. A counter
    /// that has fallen has restarted or wrapped. It says nothing, and neither does any after a gap.
    pub fn growths(
        &mut self,
        sample: &Sample,
        wanted: impl Fn(Quantity) -> bool,
        context: &Context,
    ) -> Vec<(Quantity, u64)> {
        let values = sample.values.iter().filter(|(quantity, _)| wanted(*quantity));
        let current = Self { values: values.copied().collect(), read_at: context.now.at };
        let previous = std::mem::replace(self, current);
        if self.read_at.since(previous.read_at) > context.timing.max_age(Group::LinkHealth) {
            return Vec::new();
        }
        let growths = self.values.iter().filter_map(|&(quantity, value)| {
            let (_, before) = previous.values.iter().find(|(known, _)| *known == quantity)?;
            (value > *before).then_some((quantity, (value - before) as u64))
        });
        growths.collect()
    }
}

/// Counts with their times, oldest first.
#[derive(Default)]
pub struct Tally(VecDeque<(Moment, u64)>);

impl Tally {
    pub fn add(&mut self, count: u64, now: Moment) {
        if self.0.len() == MAX_ENTRIES {
            self.0.pop_front();
        }
        self.0.push_back((now, count));
    }

    pub fn keep_last(&mut self, window: Duration, now: Moment) {
        self.0.retain(|(at, _)| now.since(*at) <= window);
    }

    pub fn total(&self) -> u64 {
        self.0.iter().fold(0, |total, (_, count)| total.saturating_add(*count))
    }
}

/// The recent readings in which a counter of errors grew by more than its limit.
#[derive(Default)]
pub struct ErrorBursts {
    counters: Counters,
    /// By counter, since single bursts on several links show no one link to be bad.
    bursts: Vec<(Quantity, Tally)>,
}

/// Too many errors.
pub struct Excess {
    pub quantity: Quantity,
    errors: u64,
    window: Duration,
}

impl Excess {
    /// Such as `500 CRC errors within 11m`.
    pub fn describe(&self, errors: &str) -> String {
        format!("{} {errors} within {}", self.errors, format_duration(self.window))
    }
}

impl ErrorBursts {
    /// Returns the worst counter that is over the limit in this reading and enough earlier ones.
    pub fn observe(
        &mut self,
        sample: &Sample,
        wanted: impl Fn(Quantity) -> bool,
        limit: &ErrorLimit,
        context: &Context,
    ) -> Option<Excess> {
        let now = context.now.at;
        self.bursts.retain_mut(|(_, bursts)| {
            bursts.keep_last(limit.window, now);
            !bursts.0.is_empty()
        });
        let growths = self.counters.growths(sample, wanted, context);
        let over_limit = growths.into_iter().filter(|(_, growth)| *growth > limit.errors);
        let excesses = over_limit.filter_map(|(quantity, growth)| {
            if self.bursts.iter().all(|(known, _)| *known != quantity) {
                self.bursts.push((quantity, Tally::default()));
            }
            let (_, bursts) = self.bursts.iter_mut().find(|(known, _)| *known == quantity)?;
            bursts.add(growth, now);
            let excess = Excess { quantity, errors: bursts.total(), window: limit.window };
            (bursts.0.len() as u64 >= limit.readings).then_some(excess)
        });
        excesses.max_by_key(|excess| excess.errors)
    }

    /// For a reading whose errors mean nothing. The earlier bursts still count.
    pub fn skip_reading(&mut self, limit: &ErrorLimit, context: &Context) {
        self.observe(&Sample::default(), |_| false, limit, context);
    }

    /// Whether no reading in the window was over the limit.
    pub fn is_quiet(&self) -> bool {
        self.bursts.is_empty()
    }
}
