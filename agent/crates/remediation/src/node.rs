//! Starts and ends resets, one at a time on a node, and only of a group that is certainly idle.

mod containers;
mod holding;
mod planning;
mod reasons;
mod running;

use std::collections::{BTreeMap, BTreeSet};

use npu_agent_model::{
    ActiveReset, InventoryChange, Moment, Observation, PermitNeed, Policy, ReportedHealth,
    ResetCommand, ResetCounts, Timestamp, Timing, Transition,
};
use npu_agent_state::{PersistedChip, PersistedState, remediation as stored};
use npu_hal::{DeviceId, Health};

use crate::budget::Budget;
use crate::facts::{ChipFacts, NodeFacts};
use crate::hold::GroupHold;
use crate::reset::Reset;
use crate::return_gate::ReturnGate;

pub struct Remediation {
    timing: Timing,
    chips: BTreeMap<DeviceId, Chip>,
    reset: Option<Reset>,
    hold: Option<GroupHold>,
    hold_permit: PermitNeed,
    /// The chips whose automatic reset waits for `container-recovery`.
    deferred: BTreeSet<DeviceId>,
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
    /// Since when this run of the agent has seen it need a reset, with its driver open throughout.
    needs_reset_since: Option<Moment>,
    /// When the driver last listed its faults, or said that it is gone.
    last_poll: Moment,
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
            needs_reset_since: None,
            last_poll: Moment::default(),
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
            hold: stored.hold.as_ref().map(|hold| GroupHold::restore(hold, now)),
            hold_permit: PermitNeed::default(),
            deferred: BTreeSet::new(),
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
        stored.hold = self.hold.as_ref().map(GroupHold::save);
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
        if let Observation::Health(id, Ok(Health::Gone | Health::Present { codes: Ok(_), .. })) =
            observation
            && let Some(chip) = self.chips.get_mut(id)
        {
            chip.last_poll = now;
        }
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
                chip.budget.holds.chip_is_well(now.at);
            }
            chip.gate.advance(condition, policy, now);
        }
        let mut command = None;
        if let Some(reset) = self.reset.take() {
            command = self.continue_reset(reset, facts, policy, now);
        } else if policy.hot_reset {
            self.reset =
                self.next_due(facts, now.at).map(|command| Reset::new(command, false, now));
        }
        self.advance_hold(facts, policy, now);
        command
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
}
