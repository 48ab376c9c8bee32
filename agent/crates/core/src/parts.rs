//! The parts of the core, and the values that pass between them. No part can name another.

use std::sync::Arc;

use npu_agent_allocation::Allocations;
use npu_agent_eviction::Evictions;
use npu_agent_health::{ChipHealth, Health, Surroundings};
use npu_agent_model::{
    Activity, BackendKind, DriverState, InventoryChange, Mode, Moment, Observation,
    PartitionCommand, Pause, PauseSource, Permit, Policy, Recovery, ReportedHealth, ResetCommand,
    Timestamp, Timing, Transition,
};
use npu_agent_remediation::{Acceptance, ChipFacts, Containers, NodeFacts, Remediation};
use npu_agent_state::{PersistedChip, PersistedState};
use npu_hal::DeviceId;

use crate::absent_chips::AbsentChips;
use crate::acceptance;
use crate::checkpoint::Checkpoint;
use crate::containers;
use crate::inventory::Inventory;
use crate::leaving;

pub struct Parts {
    pub timing: Timing,
    pub recovery: Recovery,
    pub permit: Permit,
    pub policy: Arc<Policy>,
    pub inventory: Inventory,
    pub health: Health,
    pub allocations: Allocations,
    pub remediation: Remediation,
    pub containers: Containers,
    pub acceptance: Acceptance,
    pub evictions: Evictions,
    pub checkpoint: Checkpoint,
    pub absent: AbsentChips,
    pub pause: Option<Pause>,
    pub first_start: bool,
    /// What has happened since the last output, and cannot be seen from two snapshots.
    pub transitions: Vec<Transition>,
    /// The stored chips of drivers that the settings leave out. Another plugin may be serving
    /// them, so their state is kept unchanged.
    dormant: Vec<PersistedChip>,
}

/// What the parts have decided in one step.
pub struct Decisions {
    pub facts: NodeFacts,
    pub reset: Option<ResetCommand>,
    pub partitions: Vec<PartitionCommand>,
}

impl Parts {
    pub fn restore(
        timing: Timing,
        mode: Mode,
        recovery: Recovery,
        drivers: &[BackendKind],
        policy: Arc<Policy>,
        mut state: PersistedState,
        now: Timestamp,
    ) -> Self {
        let checkpoint = Checkpoint::new(state.clone());
        let first_start = state.first_start || state.is_empty();
        let is_dormant = |chip: &mut PersistedChip| !drivers.contains(&chip.device.backend);
        let dormant = state.chips.extract_if(.., is_dormant).collect();
        let devices = state.chips.iter().map(|chip| chip.device.clone());
        Self {
            timing,
            recovery,
            permit: Permit::Absent,
            inventory: Inventory::new(drivers, devices, now.at),
            health: Health::restore(timing, policy.clone(), &state, now),
            allocations: Allocations::restore(mode, timing, &state, now.at),
            acceptance: Acceptance::restore(timing, recovery, &state, now),
            remediation: Remediation::restore(timing, &state, now.at),
            containers: Containers::restore(timing, recovery.container_recovery, &state, now.at),
            evictions: Evictions::new(timing, recovery),
            policy,
            checkpoint,
            first_start,
            pause: state.pause.map(Into::into),
            absent: AbsentChips(state.absent),
            transitions: Vec::new(),
            dormant,
        }
    }

    /// Returns the state if it has changed since the last call.
    pub fn save(&mut self) -> Option<PersistedState> {
        let chips = self.inventory.devices().values().cloned().map(PersistedChip::new).collect();
        let mut state = PersistedState { chips, ..PersistedState::default() };
        self.health.save(&mut state);
        self.allocations.save(&mut state, self.checkpoint.status());
        self.remediation.save(&mut state);
        self.containers.save(&mut state);
        self.acceptance.save(&mut state);
        state.first_start = self.first_start;
        state.pause = self.pause.map(Into::into);
        state.absent.clone_from(&self.absent.0);
        state.chips.extend(self.dormant.iter().cloned());
        self.checkpoint.update(state)
    }

    pub fn change_inventory(&mut self, changes: &[InventoryChange], now: Timestamp) {
        for change in changes {
            self.health.apply(change, now);
            self.allocations.apply(change);
            self.remediation.apply(change);
            self.acceptance.apply(change, self.inventory.had_chips(), now);
        }
    }

    /// Takes every observation but a description, which `records::describe` applies.
    pub fn observe(&mut self, mut observation: Observation, now: Timestamp) {
        acceptance::hide_test_processes(self, &mut observation, now);
        match observation {
            Observation::Outdated(driver, change) => {
                self.inventory.driver_mut(driver).outdated = Some(change);
            }
            Observation::Discovery(ref discovery) => {
                let changes = self.inventory.discovered(discovery);
                self.change_inventory(&changes, now);
                self.pass_on(&observation, now);
            }
            _ => self.pass_on(&observation, now),
        }
    }

    /// A slow driver can take longer to describe all chips than a chip has to answer. So the wait
    /// for the first answers goes on for as long as descriptions keep coming.
    pub fn extend_first_wait(&mut self, driver: BackendKind, now: Timestamp) {
        if !self.inventory.is_announced(driver) && self.health.is_slow(driver, now.at) {
            self.inventory.restart_first_wait(now.at);
            self.health.restart_first_wait(driver, now);
        }
    }

    fn pass_on(&mut self, observation: &Observation, now: Timestamp) {
        self.allocations.observe(observation, now);
        self.remediation.observe(observation, now.at);
        self.containers.observe(observation);
        let chip = observation.chip();
        let users = chip.and_then(|id| self.allocations.users(id));
        let reset = self.remediation.active_reset();
        let shared = users.is_some_and(|users| users.is_shared());
        let harmful =
            self.health.observe(observation, &Surroundings { reset: reset.as_ref(), shared }, now);
        if let (Some(id), Some(code)) = (chip, harmful.first()) {
            // Like a job, a test can cause faults, and each new attempt would cause them again.
            if !self.acceptance.may_have_caused_faults(id) {
                self.health.record_harmful(id, &harmful, &self.allocations.pod_peers(id), now);
            }
            self.acceptance.note_harmful_fault(id, *code);
        }
        self.acceptance.observe(observation, now.at);
    }

    /// Lifts a chip's separations, and clears its counts and its reset budget. Cordons stay.
    pub fn release(&mut self, id: &DeviceId) {
        if let Some(chip) = self.health.chip_mut(id) {
            chip.release();
        }
        self.remediation.release(id);
        self.inventory.trust(id);
    }

    pub fn set_paused(&mut self, source: PauseSource, paused: bool, now: Timestamp) {
        if self.must_close_drivers() {
            self.health.suspend(now);
        }
        let was_paused = self.pause.is_some();
        self.pause = Pause::after(self.pause, source, paused, now);
        if self.pause.is_some() != was_paused {
            self.transitions.push(Transition::Paused(!was_paused));
        }
    }

    /// A reset that has begun runs to its end first, or it could leave chips off the bus.
    pub fn must_close_drivers(&self) -> bool {
        self.pause.is_some() && !self.remediation.is_resetting()
    }

    /// Applies all that is due by `now`.
    pub fn advance(&mut self, now: Timestamp) -> Decisions {
        if self.must_close_drivers() {
            self.health.suspend(now);
        }
        let reset = self.remediation.active_reset();
        self.health.advance(reset.as_ref(), now);
        let (inventory, health) = (&self.inventory, &self.health);
        let can_change_vnpus = |id: &DeviceId| {
            let driver = inventory.devices().get(id).map(|device| device.backend);
            driver.is_some_and(|driver| inventory.driver_is(driver, DriverState::Open))
                && health.chip(id).is_some_and(|chip| chip.reported() != ReportedHealth::Unknown)
                && reset.as_ref().is_none_or(|reset| !reset.group.contains(id))
        };
        let partitions = self.allocations.advance(can_change_vnpus, self.checkpoint.status(), now);
        self.announce_drivers(now.at);
        let facts = self.facts(now);
        containers::advance(self, &facts, now);
        let reset = self.remediation.advance(&facts, &self.policy, now);
        acceptance::advance(self, &facts, now);
        Decisions { facts, reset, partitions }
    }

    /// Chips start unchecked, and telling kubelet or the cluster so would fail waiting pods. So a
    /// driver's chips are announced together, once all have answered or the time is up.
    fn announce_drivers(&mut self, now: Moment) {
        let drivers = self.inventory.drivers().iter();
        let waiting: Vec<_> =
            drivers.filter(|(_, status)| !status.announced).map(|(driver, _)| *driver).collect();
        for driver in waiting {
            let since = self.inventory.first_wait_since();
            let deadline = self.timing.answer_deadline(since, self.health.slow_until(driver));
            let closed = self.must_close_drivers();
            let status = self.inventory.driver_mut(driver);
            let all_answered = status.state == DriverState::Open
                && status.discovery.unidentified == 0
                && !self.health.chips_under(driver).any(ChipHealth::is_unchecked);
            status.announced = all_answered || closed || now >= deadline;
        }
    }

    /// What health, allocation and the inventory know now, for remediation and for the snapshot.
    pub fn facts(&self, now: Timestamp) -> NodeFacts {
        let mut conditions = self.health.conditions(now);
        let chips = self.inventory.devices().iter().map(|(id, device)| {
            let activity = match self.allocations.users(id) {
                Some(users) => users.activity(&self.timing, now.at),
                None => Activity::Unknown("is not known".to_owned()),
            };
            let facts = ChipFacts {
                device: device.clone(),
                condition: conditions.remove(id).unwrap_or_default(),
                activity: activity.max(self.acceptance.activity(id)),
                eviction_obstacle: leaving::obstacle(self, id),
                futile_reset: self.acceptance.why_reset_is_futile(id),
                obstacles: Vec::new(),
                driver_open: self.inventory.driver_is(device.backend, DriverState::Open),
                driver_incomplete: self.inventory.unaccounted(device.backend) > 0,
            };
            (id.clone(), facts)
        });
        let mut facts = NodeFacts {
            chips: chips.collect(),
            unattributed_activity: self.allocations.unattributed_activity(),
            storage: self.checkpoint.status().clone(),
            paused: self.pause.is_some(),
            recovery: self.recovery,
            permit: self.permit.clone(),
        };
        let wants_reset = |chip: &ChipFacts| chip.condition.needs_reset_since.is_some();
        if self.policy.hot_reset && facts.chips.values().any(wants_reset) {
            self.list_obstacles(&mut facts, now.at);
        }
        facts
    }

    /// Adds all that keeps each chip from being idle.
    pub fn list_obstacles(&self, facts: &mut NodeFacts, now: Moment) {
        for (id, chip) in &mut facts.chips {
            if let Some(users) = self.allocations.users(id) {
                chip.obstacles = users.obstacles(chip.answers(), &self.timing, now);
            }
        }
    }
}
