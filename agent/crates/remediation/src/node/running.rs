//! Takes the current reset through its steps, and records how it ends.

use npu_agent_model::{
    Moment, Policy, ResetCommand, ResetOutcome, ResetReport, Timestamp, Transition,
};

use super::{Chip, Remediation};
use crate::facts::NodeFacts;
use crate::reset::{Reset, Step, StepContext};

/// The pause after a reset is called off, in `reset-idle` periods.
const PAUSE_AFTER_CALL_OFF: u32 = 5;

impl Remediation {
    pub(super) fn reset_reported(&mut self, report: &ResetReport, now: Moment) {
        let Some(mut reset) = self.reset.take_if(|reset| reset.is_in_flight()) else { return };
        match report {
            ResetReport::Refused(_) => {
                self.call_off(&reset, now);
                return;
            }
            ResetReport::Failed(why) => {
                self.mark_off_bus(&reset.command.group, now);
                reset.call_ended(Some(why.clone()), now);
            }
            ResetReport::Issued => reset.call_ended(None, now),
        }
        self.reset = Some(reset);
    }

    /// Puts the reset back, unless it has ended.
    pub(super) fn continue_reset(
        &mut self,
        mut reset: Reset,
        facts: &NodeFacts,
        policy: &Policy,
        now: Timestamp,
    ) -> Option<ResetCommand> {
        let target = facts.chips.get(&reset.command.target)?;
        let (timing, booted, hot_reset) = (&self.timing, &self.booted, policy.hot_reset);
        let step =
            reset.step(target, &StepContext { facts, timing, hot_reset, booted, now: now.at });
        let mut command = None;
        match step {
            Step::Wait => {}
            Step::Charge => {
                for chip in self.group_mut(&reset.command.group) {
                    chip.budget.spend(now.at);
                }
            }
            Step::Issue => command = Some(reset.command.clone()),
            Step::CallTimedOut => self.mark_off_bus(&reset.command.group, now.at),
            Step::StartChecking => self.booted.clear(),
            Step::CallOff => {
                self.call_off(&reset, now.at);
                self.withhold_unbooted(&reset, now);
                return None;
            }
            Step::Fail(why) => {
                if !reset.try_next_channel(target, now.at) {
                    self.fail(&reset, &why, now);
                    return None;
                }
            }
            Step::Succeed => {
                self.settle_hold(&reset, ResetOutcome::Succeeded, now.at);
                self.record_outcome(&reset, ResetOutcome::Succeeded);
                return None;
            }
        }
        self.reset = Some(reset);
        command
    }

    fn call_off(&mut self, reset: &Reset, now: Moment) {
        let until = now + self.timing.reset_idle * PAUSE_AFTER_CALL_OFF;
        // The pause is there to offer the healthy chips for a while, and a hold would not.
        let postpones = !self.hold_outlasts(reset);
        for Chip { budget, .. } in self.group_mut(&reset.command.group) {
            if postpones {
                budget.postpone(until);
            }
            if reset.is_charged_and_unused() {
                budget.refund();
            } else if reset.issued.is_some() {
                budget
                    .failed("it did not help, and the next channel could not be tried".to_owned());
            }
        }
        self.settle_hold(reset, ResetOutcome::CalledOff, now);
        self.record_outcome(reset, ResetOutcome::CalledOff);
    }

    fn fail(&mut self, reset: &Reset, why: &str, now: Timestamp) {
        for chip in self.group_mut(&reset.command.group) {
            chip.budget.failed(why.to_owned());
        }
        self.withhold_unbooted(reset, now);
        self.settle_hold(reset, ResetOutcome::Failed, now.at);
        self.record_outcome(reset, ResetOutcome::Failed);
    }

    fn withhold_unbooted(&mut self, reset: &Reset, now: Timestamp) {
        for (id, chip) in &mut self.chips {
            if reset.issued.is_some() && reset.involves(id) && !self.booted.contains(id) {
                chip.gate.unbooted = Some(now);
            }
        }
    }

    fn record_outcome(&mut self, reset: &Reset, outcome: ResetOutcome) {
        let target = &reset.command.target;
        let Some(Chip { resets, .. }) = self.chips.get_mut(target) else { return };
        match outcome {
            ResetOutcome::Succeeded => resets.succeeded += 1,
            ResetOutcome::Failed => resets.failed += 1,
            ResetOutcome::CalledOff => resets.called_off += 1,
        }
        self.transitions.push(Transition::ResetEnded { chip: target.clone(), outcome });
    }
}
