//! What the detectors of degradation have in common. Each is a [`Judge`] of readings, and
//! [`Degraded`] makes a [`Detector`] of it.

mod counters;
mod finding;
mod streak;

use npu_agent_model::{Check, EndCondition, Observation, Reason};
use npu_agent_state::PersistedChip;

pub use counters::{Counters, ErrorBursts, Tally};
pub use finding::Finding;
pub use streak::Streak;

use crate::detector::{Context, Detector};

/// Decides when a finding begins and ends. A judge holds only recent readings: it is replaced by a
/// new one whenever the chip boots, and is not stored.
pub trait Judge: Default + Send {
    const CHECK: Check;

    fn observe(&mut self, observation: &Observation, finding: &mut Finding, context: &Context);

    /// What ends the finding, in the words that `status` shows.
    fn way_out(finding: &Finding) -> &'static str;
}

#[derive(Default)]
pub struct Degraded<J> {
    judge: J,
    finding: Finding,
}

impl<J: Judge> Degraded<J> {
    fn key() -> &'static str {
        J::CHECK.into()
    }

    fn is_enabled(context: &Context) -> bool {
        !context.policy.degradation.disabled.contains(&J::CHECK)
    }
}

impl<J: Judge> Detector for Degraded<J> {
    fn observe(&mut self, observation: &Observation, _shared: bool, context: &Context) {
        if context.booting {
            self.judge = J::default();
        } else if Self::is_enabled(context) {
            self.judge.observe(observation, &mut self.finding, context);
        }
    }

    fn advance(&mut self, context: &Context) {
        if !Self::is_enabled(context) {
            *self = Self::default();
        } else if context.booting {
            // Counters restart and links train. That proves the chip neither ill nor well.
            self.judge = J::default();
            self.finding.note_reading(context);
        }
        self.finding.advance(context);
    }

    fn reason(&self, context: &Context) -> Option<Reason> {
        let (cause, since) = self.finding.shown()?;
        Some(Reason {
            cause,
            impact: context.policy.impact_of(J::CHECK),
            since,
            end_condition: EndCondition::Described(J::way_out(&self.finding)),
        })
    }

    fn release(&mut self) {
        if self.finding.shown().is_none_or(|(cause, _)| cause.properties().releasable) {
            *self = Self::default();
        }
    }

    fn chip_replaced(&mut self) {
        *self = Self::default();
    }

    fn save(&self, stored: &mut PersistedChip) {
        if let Some(finding) = self.finding.save() {
            stored.degradation.insert(Self::key().to_owned(), finding);
        }
    }

    fn restore(&mut self, stored: &PersistedChip) {
        if let Some(finding) = stored.degradation.get(Self::key()) {
            self.finding = Finding::restore(finding);
        }
    }
}
