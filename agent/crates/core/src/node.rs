//! The core's interface: inputs and the time go in, and an [`Output`] comes out.

use std::collections::BTreeMap;
use std::sync::Arc;

use npu_agent_allocation::Fitness;
use npu_agent_model::{
    Action, BackendKind, CommandError, CommandOutcome, DriverState, HostLinks, Input, Lease,
    LeaseItem, LeaseRefusal, LeasedDevice, Mode, Moment, Observation, OperatorEdit,
    PartitionCommand, Policy, Recovery, ResetCommand, Snapshot, Timestamp, Timing, Transition,
};
use npu_agent_remediation::NodeFacts;
use npu_agent_state::PersistedState;
use npu_hal::DeviceId;

use crate::parts::{Decisions, Parts};
use crate::records::{self, Adoption};
use crate::{command, leaving, publish, transitions};

pub struct CoreConfig {
    pub timing: Timing,
    pub mode: Mode,
    pub recovery: Recovery,
    /// The drivers that the settings ask for.
    pub drivers: Vec<BackendKind>,
}

pub struct Core {
    pub(crate) parts: Parts,
    /// These only pass through to the snapshot.
    host_links: HostLinks,
    published: Arc<Snapshot>,
}

/// What follows from all that the core has been told.
pub struct Output {
    /// The same `Arc` as in the last output if nothing has changed.
    pub snapshot: Arc<Snapshot>,
    /// What has changed since the last output.
    pub transitions: Vec<Transition>,
    /// When to call [`Core::advance`] again, if no input comes first.
    pub deadline: Moment,
    /// Set if there is a new state to store.
    pub state: Option<PersistedState>,
    /// The revision of the latest state.
    pub revision: u64,
    pub reset: Option<ResetCommand>,
    pub partitions: Vec<PartitionCommand>,
}

impl Core {
    pub fn new(
        config: CoreConfig,
        policy: Arc<Policy>,
        state: PersistedState,
        now: Timestamp,
    ) -> Self {
        let CoreConfig { timing, mode, recovery, drivers } = config;
        Self {
            parts: Parts::restore(timing, mode, recovery, &drivers, policy, state, now),
            host_links: HostLinks::new(),
            published: Arc::default(),
        }
    }

    pub fn handle(&mut self, input: Input, now: Timestamp) {
        let parts = &mut self.parts;
        match input {
            Input::Policy(policy) => {
                parts.health.set_policy(policy.clone());
                parts.policy = policy;
            }
            Input::Driver(Observation::Described(device)) => {
                parts.extend_first_wait(device.backend, now);
                records::describe(parts, *device, now);
            }
            Input::Driver(observation) => parts.observe(observation, now),
            Input::DriverNotOpen(driver, state) => {
                parts.inventory.driver_mut(driver).state = state;
                parts.allocations.driver_closed(driver);
            }
            Input::HostLinks(links) => self.host_links = links,
            Input::Operator(edit) => apply_edit(parts, edit, now),
            Input::Pods(facts) => parts.allocations.set_pod_facts(facts),
            Input::Permit(permit) => parts.permit = permit,
            Input::Watched(pods) => parts.evictions.set_watched(pods),
            Input::ListedAfter(pods) => leaving::listed_after(parts, &pods),
            Input::Withdrawn(chips) => parts.evictions.set_withdrawn(chips),
            Input::EvictionAnswered(attempt, answer) => {
                parts.evictions.answered(&attempt, answer, now);
            }
            Input::IdsMapped(mappings) => {
                for mapping in mappings.iter().filter_map(|(_, mapping)| mapping.as_ref()) {
                    parts.evictions.forget_chips_of(&mapping.uid);
                }
                parts.allocations.map_ids(mappings);
            }
            Input::Allocated(ids) => parts.allocations.note_allocation(&ids, now.at),
            Input::Listed(pods) => parts.allocations.set_listed_pods(pods),
            Input::Claimants(claimants) => parts.allocations.set_claimants(claimants),
            Input::Holders(Ok(listed)) => parts.allocations.set_holders(&listed, now.at),
            Input::Holders(Err(why)) => {
                parts.allocations.lose_holders(why, now.at);
                parts.evictions.doubt_listing();
            }
            Input::PodEnded(uid, how) => parts.allocations.pod_ended(uid, how),
            Input::LeaseEnded(key) => parts.allocations.end_lease(&key),
            Input::Abandoned(key) => parts.allocations.abandon_lease(&key),
            Input::Containers(report) => parts.containers.reported(report, now),
            Input::Stored(Ok(revision)) => parts.checkpoint.stored(revision),
            Input::Stored(Err(error)) => parts.checkpoint.failed(error),
            Input::Test(report) => parts.acceptance.report(report, now),
            Input::Stalled(stall) => {
                parts.inventory.discount_stall(stall);
                parts.health.discount_stall(stall);
            }
        }
    }

    /// Applies all that is due by `now`.
    pub fn advance(&mut self, now: Timestamp) -> Output {
        let Decisions { facts, reset, partitions } = self.parts.advance(now);
        let mut snapshot = publish::snapshot(&self.parts, &facts, now.at);
        snapshot.host_links.clone_from(&self.host_links);
        let evictions = leaving::decide(&mut self.parts, &mut snapshot, now);
        let mut changes = std::mem::take(&mut self.parts.transitions);
        changes.extend(self.parts.health.take_transitions());
        changes.extend(self.parts.remediation.take_transitions());
        changes.extend(self.parts.containers.take_transitions());
        changes.extend(self.parts.acceptance.take_transitions());
        if snapshot != *self.published {
            changes.extend(transitions::between(&self.published, &snapshot));
            self.published = Arc::new(snapshot);
        }
        changes.extend(evictions);
        let state = self.parts.save();
        Output {
            snapshot: self.published.clone(),
            transitions: changes,
            deadline: self.deadline(now.at),
            state,
            revision: self.parts.checkpoint.status().latest,
            reset,
            partitions,
        }
    }

    fn deadline(&self, now: Moment) -> Moment {
        let Parts { timing, inventory, health, .. } = &self.parts;
        let reasons = self.published.chips.iter().flat_map(|chip| &chip.reasons);
        reasons
            .filter_map(|reason| reason.end_condition.deadline())
            .chain(health.answer_deadlines())
            .chain(self.parts.evictions.deadlines())
            .chain([inventory.first_wait_since() + timing.answer_timeout])
            .filter(|deadline| *deadline > now)
            .fold(now + timing.intervals().longest_sleep, Moment::min)
    }

    /// Takes the lease if it is new, and returns its devices once they are ready. Ask again after a
    /// refusal that can pass, and send [`Input::Abandoned`] on giving up.
    pub fn lease(&mut self, lease: Lease, now: Moment) -> Result<Vec<LeasedDevice>, LeaseRefusal> {
        // Inputs may have come since the last output, so the published verdicts may be stale.
        let facts = self.parts.facts(Timestamp { at: now, ..Timestamp::default() });
        let mut fitness = BTreeMap::new();
        for LeaseItem { chip, .. } in &lease.items {
            fitness.insert(chip.clone(), self.fitness(chip, &facts, now));
        }
        self.parts.allocations.lease(lease, &fitness, self.parts.checkpoint.status())
    }

    fn fitness(&self, id: &DeviceId, facts: &NodeFacts, now: Moment) -> Fitness {
        let Parts { inventory, health, .. } = &self.parts;
        let is_opening = |driver: &BackendKind| inventory.driver_is(*driver, DriverState::Opening);
        match facts.chips.get(id) {
            None if inventory.drivers().keys().any(is_opening) => Fitness::DriverOpening,
            None => Fitness::UnknownChip,
            Some(chip) if is_opening(&chip.device.backend) => Fitness::DriverOpening,
            Some(chip) => {
                let view = publish::chip_view(&self.parts, chip, facts, &health.alarm_views(), now);
                view.unfit().map_or(Fitness::Fit, Fitness::Unfit)
            }
        }
    }

    /// Executes an operator's command on the chip called `name`.
    pub fn act(
        &mut self,
        name: &str,
        action: Action,
        now: Timestamp,
    ) -> Result<CommandOutcome, CommandError> {
        let outcome = command::execute(&mut self.parts, name, action, now)?;
        self.parts.transitions.push(Transition::OperatorActed(outcome.clone()));
        Ok(outcome)
    }
}

fn apply_edit(parts: &mut Parts, edit: OperatorEdit, now: Timestamp) {
    match edit {
        OperatorEdit::Cordoned(chips) => parts.health.set_annotation_cordons(&chips, now),
        OperatorEdit::Adopt { chip, die_id, code, level, unix_ms } => {
            records::adopt(parts, Adoption { chip, die_id, code, level, unix_ms }, now);
        }
        OperatorEdit::Paused(source, paused) => parts.set_paused(source, paused, now),
        OperatorEdit::AdoptionDone => parts.first_start = false,
        OperatorEdit::Release(chip) => parts.release(&chip),
        OperatorEdit::Awaiting { chip, network, held } => {
            parts.remediation.set_awaiting(&chip, network, held, now);
        }
    }
}
