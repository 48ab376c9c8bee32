//! What `container-recovery` needs of the resets and their budget.

use std::collections::BTreeSet;

use npu_agent_model::Moment;
use npu_hal::DeviceId;

use super::Remediation;
use crate::facts::{ChipFacts, NodeFacts};

impl Remediation {
    /// The group of an automatic reset that could start now, or why none could.
    pub(crate) fn could_reset(
        &self,
        target: &ChipFacts,
        facts: &NodeFacts,
        now: Moment,
    ) -> Result<Vec<DeviceId>, String> {
        let chip = self.chips.get(&target.device.id);
        if let Some(refusal) = chip.and_then(|chip| chip.budget.refusal(&self.timing, now)) {
            return Err(refusal.why);
        }
        if let Some(why) = target.futile_reset {
            return Err(why.to_owned());
        }
        // A fault that was only read from the state file must not end any work.
        if chip.is_none_or(|chip| now.since(chip.last_poll) > self.timing.answer_timeout) {
            return Err("the driver has not confirmed the fault lately".to_owned());
        }
        self.plan(target, facts).map(|command| command.group).map_err(|why| why.to_string())
    }

    /// Whether the driver has reported the chip's need for a reset for all of `evict-delay`.
    pub(crate) fn has_lasting_fault(&self, id: &DeviceId, facts: &NodeFacts) -> bool {
        self.chips.get(id).is_some_and(|chip| chip.is_need_confirmed(&facts.recovery))
    }

    /// No automatic reset of these chips starts until the next call.
    pub(crate) fn defer_resets(&mut self, chips: BTreeSet<DeviceId>) {
        self.deferred = chips;
    }

    /// Since the chip was last healthy.
    pub(crate) fn failed_resets(&self, id: &DeviceId) -> u32 {
        self.chips.get(id).map_or(0, |chip| chip.budget.failures())
    }

    /// Charges a reset to each chip of the group that has had none charged after `since`.
    pub(crate) fn charge_once(&mut self, group: &[DeviceId], since: Moment, now: Moment) {
        for chip in self.group_mut(group).filter(|chip| !chip.budget.is_spent_after(since)) {
            chip.budget.spend(now);
        }
    }

    pub(crate) fn count_failure(&mut self, group: &[DeviceId], why: &str) {
        for chip in self.group_mut(group) {
            chip.budget.failed(why.to_owned());
        }
    }
}
