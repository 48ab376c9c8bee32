//! The reasons that remediation gives a chip.

use npu_agent_model::{Cause, EndCondition, Impact, Moment, Policy, Reason};

use super::{Chip, Remediation};
use crate::budget::Refusal;
use crate::facts::{ChipFacts, NodeFacts};

impl Remediation {
    /// Health's reasons for a chip as they are to be acted on, followed by remediation's own.
    pub fn reasons(
        &self,
        target: &ChipFacts,
        facts: &NodeFacts,
        policy: &Policy,
        now: Moment,
    ) -> Vec<Reason> {
        let id = &target.device.id;
        let mut reasons = target.condition.reasons.clone();
        let Some(chip) = self.chips.get(id) else { return reasons };
        if let Some(reset) = self.reset.as_ref().filter(|reset| reset.involves(id)) {
            // What the agent's own reset causes must not evict anything.
            for reason in &mut reasons {
                if reset.issued.is_some_and(|issued| reason.since.at >= issued) {
                    reason.impact = reason.impact.min(Impact::Withhold);
                }
            }
            reasons.push(reset.reason());
        } else if policy.hot_reset {
            reasons.extend(self.hold_on(id).map(|hold| hold.reason(&facts.recovery)));
            reasons.extend(self.unrepaired(chip, target, facts, now));
        }
        reasons.extend(chip.gate.reasons(&target.condition, policy));
        reasons
    }

    /// Why a chip that needs a reset is not getting one.
    fn unrepaired(
        &self,
        chip: &Chip,
        target: &ChipFacts,
        facts: &NodeFacts,
        now: Moment,
    ) -> Option<Reason> {
        let since = target.condition.needs_reset_since?;
        let (why, end_condition) = match chip.budget.refusal(&self.timing, now) {
            Some(Refusal { why, until: Some(until) }) => (why, EndCondition::Released(until)),
            Some(Refusal { why, until: None }) => {
                (why, EndCondition::Described("needs an operator: `npu-agent reset` tries again"))
            }
            None => {
                let blockers = self.plan(target, facts).err()?;
                let changes = EndCondition::Described("the chip is reset once that changes");
                match self.explain_hold(target, facts, now) {
                    Some((more, end)) => (format!("{blockers}; {more}"), end.unwrap_or(changes)),
                    None => (blockers.to_string(), changes),
                }
            }
        };
        let cause = Cause::Unrepaired { why, needs_help: chip.budget.is_exhausted(now) };
        Some(Reason { cause, impact: Impact::Report, since, end_condition })
    }
}
