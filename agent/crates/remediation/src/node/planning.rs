//! Decides whether a reset can start, and says what blocks it.

use npu_agent_model::{Activity, Moment, ResetBlocker, ResetCommand, Timestamp};

use super::Remediation;
use crate::facts::{ChipFacts, NodeFacts};
use crate::reset::Reset;

impl Remediation {
    /// A reset of `target` that could start now.
    pub(super) fn plan(
        &self,
        target: &ChipFacts,
        facts: &NodeFacts,
    ) -> Result<ResetCommand, ResetBlocker> {
        let channel = target.device.reset.as_ref().and_then(|plan| plan.channels.first());
        let channel = *channel.ok_or(ResetBlocker::UnknownGroup)?;
        if facts.paused {
            return Err(ResetBlocker::Paused);
        }
        if let Some(other) = &self.reset {
            return Err(ResetBlocker::OtherReset(other.command.target.clone()));
        }
        let group = facts.group_of(target);
        if let Activity::Busy(why) | Activity::Unknown(why) = facts.group_activity(&group) {
            return Err(ResetBlocker::NotIdle(why));
        }
        if let Some(error) = &facts.storage.error {
            return Err(ResetBlocker::CannotStore(error.clone()));
        }
        Ok(ResetCommand { target: target.device.id.clone(), group, channel })
    }

    /// Starts a reset that an operator asks for, whatever the budget. Returns the size of its group.
    pub fn request_reset(
        &mut self,
        target: &ChipFacts,
        facts: &NodeFacts,
        now: Timestamp,
    ) -> Result<usize, ResetBlocker> {
        let command = self.plan(target, facts)?;
        let size = command.group.len();
        self.reset = Some(Reset::new(command, true, now));
        Ok(size)
    }

    pub(super) fn next_due(&self, facts: &NodeFacts, now: Moment) -> Option<ResetCommand> {
        self.chips.iter().find_map(|(id, chip)| {
            let target = facts.chips.get(id)?;
            let due = target.condition.needs_reset_since.is_some()
                && chip.budget.refusal(&self.timing, now).is_none();
            if due { self.plan(target, facts).ok() } else { None }
        })
    }
}
