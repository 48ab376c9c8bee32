//! Starts and ends resets, one at a time on a node, and only of a group that is certainly idle.

use std::collections::{BTreeMap, BTreeSet};

use npu_agent_model::{
    ActiveReset, Activity, Cause, EndCondition, Impact, InventoryChange, Moment, Observation,
    Policy, Reason, ReportedHealth, ResetBlocker, ResetCommand, ResetCounts, ResetOutcome,
    ResetReport, Timestamp, Timing, Transition,
};
use npu_agent_state::{PersistedChip, PersistedState, remediation as stored};
use npu_hal::{DeviceId, Health};

use crate::budget::{Budget, Refusal};
use crate::facts::{ChipFacts, NodeFacts};
use crate::reset::{Reset, Step, StepContext};
use crate::return_gate::ReturnGate;

/// The pause after a reset is called off, in `reset-idle` periods.
const PAUSE_AFTER_CALL_OFF: u32 = 5;

pub struct Remediation {
    timing: Timing,
    chips: BTreeMap<DeviceId, Chip>,
    reset: Option<Reset>,
    /// The chips that a probe started after the reset has seen finish booting.
    booted: BTreeSet<DeviceId>,
    transitions: Vec<Transition>,
}

#[derive(Default)]
struct Chip {
    budget: Budget,
    gate: ReturnGate,
    /// Since when it may be off the bus, because a reset of it did not report success.
    off_bus: Option<Moment>,
    resets: ResetCounts,
}

/// What the reset and its aftermath need from one driver's probe. See `DriverView`.
#[derive(Default)]
pub struct ResetProgress {
    pub needs_same_probe: bool,
    pub needs_new_probe: bool,
    pub in_flight: bool,
    pub checking: bool,
    /// Some chip has not finished booting since an earlier reset.
    pub any_unbooted: bool,
}

impl Chip {
    fn restore(stored: &PersistedChip) -> Self {
        Self {
            budget: Budget::restore(&stored.record.budget),
            gate: ReturnGate::restore(stored),
            off_bus: stored.liveness.off_bus,
            resets: ResetCounts::default(),
        }
    }

    fn release(&mut self) {
        self.budget = Budget::default();
        self.gate.stop_awaiting();
    }
}

impl Remediation {
    pub fn restore(timing: Timing, stored: &PersistedState, now: Moment) -> Self {
        let chips = stored.chips.iter().map(|chip| (chip.device.id.clone(), Chip::restore(chip)));
        let mut remediation = Self {
            timing,
            chips: chips.collect(),
            reset: stored.reset.as_ref().map(|reset| Reset::restore(reset, now)),
            booted: BTreeSet::new(),
            transitions: Vec::new(),
        };
        // The agent may have stopped between taking the chips off the bus and the rescan.
        if let Some(reset) = &stored.reset
            && matches!(reset.phase, stored::Phase::Storing { .. } | stored::Phase::Resetting)
        {
            remediation.mark_off_bus(&reset.command.group, now);
        }
        remediation
    }

    /// Fills in this part of the node, and of each chip that `stored` lists.
    pub fn save(&self, stored: &mut PersistedState) {
        stored.reset = self.reset.as_ref().map(Reset::save);
        for stored_chip in &mut stored.chips {
            if let Some(chip) = self.chips.get(&stored_chip.device.id) {
                chip.gate.save(stored_chip);
                stored_chip.record.budget = chip.budget.save();
                stored_chip.liveness.off_bus = chip.off_bus;
            }
        }
    }

    pub fn apply(&mut self, change: &InventoryChange) {
        match change {
            InventoryChange::Added(device) => {
                self.chips.insert(device.id.clone(), Chip::default());
            }
            InventoryChange::Updated(_) => {}
            InventoryChange::Replaced(device) => self.release(&device.id),
            InventoryChange::Renamed { from, to } => {
                if let Some(chip) = self.chips.remove(from) {
                    self.chips.insert(to.clone(), chip);
                }
            }
            InventoryChange::Removed(id) => {
                self.chips.remove(id);
            }
        }
    }

    /// Gives a chip the budget, and any wait for an operator, of `stored`.
    pub fn set_record(&mut self, stored: &PersistedChip) {
        if let Some(chip) = self.chips.get_mut(&stored.device.id) {
            chip.budget = Budget::restore(&stored.record.budget);
            chip.gate = ReturnGate::restore(stored);
        }
    }

    /// Renews a chip's budget, and ends its wait for an operator.
    pub fn release(&mut self, id: &DeviceId) {
        if let Some(chip) = self.chips.get_mut(id) {
            chip.release();
        }
    }

    pub fn stop_awaiting_boot(&mut self, id: &DeviceId) {
        if let Some(chip) = self.chips.get_mut(id) {
            chip.gate.unbooted = None;
        }
    }

    /// Whether a recovered chip, or its network, waits for an operator.
    pub fn set_awaiting(&mut self, id: &DeviceId, network: bool, awaits: bool, now: Timestamp) {
        if let Some(chip) = self.chips.get_mut(id) {
            chip.gate.set_awaiting(network, awaits, now);
        }
    }

    pub fn observe(&mut self, observation: &Observation, now: Moment) {
        match observation {
            Observation::Health(id, Ok(Health::Gone)) => {
                self.booted.remove(id);
            }
            Observation::Health(id, Ok(Health::Present { .. })) | Observation::Answered(id) => {
                if let Some(chip) = self.chips.get_mut(id) {
                    chip.off_bus = None;
                }
            }
            // A rescan also succeeds if it finds nothing, as it does before the chip's link is up.
            // So rescans go on for the boot time-out.
            Observation::Rescanned(id, Ok(())) => {
                if let Some(chip) = self.chips.get_mut(id) {
                    chip.off_bus.take_if(|since| now.since(*since) >= self.timing.boot_timeout);
                }
            }
            Observation::Booted(id) => {
                self.stop_awaiting_boot(id);
                self.booted.insert(id.clone());
            }
            Observation::Reset(report) => self.reset_reported(report, now),
            _ => {}
        }
    }

    fn reset_reported(&mut self, report: &ResetReport, now: Moment) {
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

    /// A reset counts against every chip that it hits. Otherwise a chip that it broke would start
    /// with a full budget.
    fn group_mut(&mut self, group: &[DeviceId]) -> impl Iterator<Item = &mut Chip> {
        self.chips.iter_mut().filter(|(id, _)| group.contains(id)).map(|(_, chip)| chip)
    }

    fn mark_off_bus(&mut self, group: &[DeviceId], now: Moment) {
        for chip in self.group_mut(group) {
            chip.off_bus = Some(now);
        }
    }

    /// A reset of `target` that could start now.
    fn plan(&self, target: &ChipFacts, facts: &NodeFacts) -> Result<ResetCommand, ResetBlocker> {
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

    /// Applies all that is due by `now`, and returns a reset to execute.
    pub fn advance(
        &mut self,
        facts: &NodeFacts,
        policy: &Policy,
        now: Timestamp,
    ) -> Option<ResetCommand> {
        for (id, chip) in &mut self.chips {
            let Some(ChipFacts { condition, .. }) = facts.chips.get(id) else { continue };
            if condition.reported == ReportedHealth::Well && chip.gate.unbooted.is_none() {
                chip.budget.clear_failures();
            }
            chip.gate.advance(condition, policy, now);
        }
        if let Some(reset) = self.reset.take() {
            return self.continue_reset(reset, facts, policy, now);
        }
        if policy.hot_reset {
            self.reset =
                self.next_due(facts, now.at).map(|command| Reset::new(command, false, now));
        }
        None
    }

    fn next_due(&self, facts: &NodeFacts, now: Moment) -> Option<ResetCommand> {
        self.chips.iter().find_map(|(id, chip)| {
            let target = facts.chips.get(id)?;
            let due = target.condition.needs_reset_since.is_some()
                && chip.budget.refusal(&self.timing, now).is_none();
            if due { self.plan(target, facts).ok() } else { None }
        })
    }

    /// Puts the reset back, unless it has ended.
    fn continue_reset(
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
                self.record_outcome(&reset, ResetOutcome::Succeeded);
                return None;
            }
        }
        self.reset = Some(reset);
        command
    }

    fn call_off(&mut self, reset: &Reset, now: Moment) {
        let until = now + self.timing.reset_idle * PAUSE_AFTER_CALL_OFF;
        for Chip { budget, .. } in self.group_mut(&reset.command.group) {
            budget.postpone(until);
            if reset.is_charged_and_unused() {
                budget.refund();
            } else if reset.issued.is_some() {
                budget
                    .failed("it did not help, and the next channel could not be tried".to_owned());
            }
        }
        self.record_outcome(reset, ResetOutcome::CalledOff);
    }

    fn fail(&mut self, reset: &Reset, why: &str, now: Timestamp) {
        for chip in self.group_mut(&reset.command.group) {
            chip.budget.failed(why.to_owned());
        }
        self.withhold_unbooted(reset, now);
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

    /// The resets that have ended since the last call.
    pub fn take_transitions(&mut self) -> Vec<Transition> {
        std::mem::take(&mut self.transitions)
    }

    pub fn active_reset(&self) -> Option<ActiveReset> {
        let reset = self.reset.as_ref()?;
        Some(ActiveReset { issued: reset.issued?, group: reset.command.group.clone() })
    }

    pub fn is_resetting(&self) -> bool {
        self.reset.is_some()
    }

    /// Whether the chip is in the group of the current reset, issued or not.
    pub fn is_in_reset(&self, id: &DeviceId) -> bool {
        self.reset.as_ref().is_some_and(|reset| reset.involves(id))
    }

    /// For the driver that has these chips.
    pub fn progress(&self, chips: &[&DeviceId]) -> ResetProgress {
        let is_unbooted = |id| self.chips.get(id).is_some_and(|chip| chip.gate.unbooted.is_some());
        let any_unbooted = chips.iter().any(|id| is_unbooted(*id));
        match &self.reset {
            Some(reset) if chips.iter().any(|id| reset.involves(id)) => ResetProgress {
                needs_same_probe: reset.needs_same_probe(),
                needs_new_probe: reset.needs_new_probe(),
                in_flight: reset.is_in_flight(),
                checking: reset.is_checking(),
                any_unbooted,
            },
            _ => ResetProgress { any_unbooted, ..ResetProgress::default() },
        }
    }

    pub fn may_be_off_bus(&self, id: &DeviceId) -> bool {
        self.chips.get(id).is_some_and(|chip| chip.off_bus.is_some())
    }

    pub fn reset_counts(&self, id: &DeviceId) -> ResetCounts {
        self.chips.get(id).map(|chip| chip.resets).unwrap_or_default()
    }

    /// Whether the chip will stay withheld after it has recovered.
    pub fn needs_operator(&self, id: &DeviceId, policy: &Policy) -> bool {
        self.chips.get(id).is_some_and(|chip| chip.gate.needs_operator(policy))
    }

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
            None => (
                self.plan(target, facts).err()?.to_string(),
                EndCondition::Described("the chip is reset once that changes"),
            ),
        };
        let cause = Cause::Unrepaired { why, needs_help: chip.budget.is_exhausted(now) };
        Some(Reason { cause, impact: Impact::Report, since, end_condition })
    }
}
