//! Decides whether a reset can start, and says what blocks it.

use npu_agent_model::{Moment, ResetBlocker, ResetBlockers, ResetCommand, Timestamp};

use super::Remediation;
use crate::facts::{ChipFacts, NodeFacts};
use crate::obstacles;
use crate::reset::Reset;

impl Remediation {
    /// A reset of `target` that could start now, or all that blocks it.
    pub(super) fn plan(
        &self,
        target: &ChipFacts,
        facts: &NodeFacts,
    ) -> Result<ResetCommand, ResetBlockers> {
        let channel = target.device.reset.as_ref().and_then(|plan| plan.channels.first());
        // Nothing else matters for a chip that can never be reset.
        let channel = *channel.ok_or_else(|| ResetBlockers(vec![ResetBlocker::UnknownGroup]))?;
        let mut blockers = Vec::new();
        if facts.paused {
            blockers.push(ResetBlocker::Paused);
        }
        if let Some(other) = &self.reset {
            blockers.push(ResetBlocker::OtherReset(other.command.target.clone()));
        }
        let group = facts.group_of(target);
        let obstacles = obstacles::of_group(facts, &group);
        if !obstacles.is_empty() {
            let texts = obstacles.into_iter().map(|obstacle| obstacle.text);
            blockers.push(ResetBlocker::NotIdle(texts.collect()));
        }
        if let Some(error) = &facts.storage.error {
            blockers.push(ResetBlocker::CannotStore(error.clone()));
        }
        if !blockers.is_empty() {
            return Err(ResetBlockers(blockers));
        }
        Ok(ResetCommand { target: target.device.id.clone(), group, channel })
    }

    /// Starts a reset that an operator asks for, whatever the budget. Returns the size of its group.
    pub fn request_reset(
        &mut self,
        target: &ChipFacts,
        facts: &NodeFacts,
        now: Timestamp,
    ) -> Result<usize, ResetBlockers> {
        let command = self.plan(target, facts)?;
        let size = command.group.len();
        self.reset = Some(Reset::new(command, true, now));
        Ok(size)
    }

    pub(super) fn next_due(&self, facts: &NodeFacts, now: Moment) -> Option<ResetCommand> {
        self.chips.iter().find_map(|(id, chip)| {
            let target = facts.chips.get(id)?;
            let due = target.condition.needs_reset_since.is_some()
                && !self.deferred.contains(id)
                && chip.budget.refusal(&self.timing, now).is_none();
            if due { self.plan(target, facts).ok() } else { None }
        })
    }
}
