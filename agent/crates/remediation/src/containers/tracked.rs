//! One container, from the decision to stop it until it runs again or is given up.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_agent_model::{
    ContainerAction, ContainerKey, ContainerOrder, ContainerOutcome, HOUR, HostContainer, Impact,
    Moment, OrderOutcome, Reason, RestartPolicy, Timestamp, Timing, TrackedContainer,
};
use npu_agent_state::containers::{self as stored, Step};
use npu_hal::DeviceId;

use super::selection::Selected;

const MAX_STOP_ATTEMPTS: u32 = 3;
const MAX_START_ATTEMPTS: u32 = 5;
/// Nobody expects a container to come back after this long.
const LONGEST_WAIT: Duration = HOUR.saturating_mul(24);
/// Docker's longest pause before it restarts a container. A container that is stopped during that
/// pause keeps the earlier time of its end.
const RESTART_PAUSE_MS: u64 = 60_000;

pub struct Tracked {
    pub key: ContainerKey,
    /// Why it is not started yet.
    pub waits_for: Option<String>,
    record: stored::Container,
}

pub enum Change {
    Stopped,
    AttemptFailed(String),
    Finished(ContainerOutcome, Option<String>),
}

fn finished(outcome: ContainerOutcome, why: impl Into<String>) -> Option<Change> {
    Some(Change::Finished(outcome, Some(why.into())))
}

impl Tracked {
    pub fn new(
        selected: &Selected,
        reasons: &BTreeMap<DeviceId, Vec<Reason>>,
        now: Timestamp,
    ) -> Self {
        let Selected { container, chips, on_faulty_chip } = selected;
        let tolerated = |chip: &DeviceId| {
            let reasons = reasons.get(chip).map_or(&[][..], Vec::as_slice);
            // A chip that work must leave has to be wholly fit before that work returns.
            if reasons.iter().any(|reason| reason.impact == Impact::Evict) {
                return Vec::new();
            }
            let withholding = reasons.iter().filter(|reason| reason.impact == Impact::Withhold);
            withholding.map(|reason| reason.cause.kind().to_owned()).collect()
        };
        Self::restore(stored::Container {
            key: container.key.clone().into(),
            run: container.run.clone().unwrap_or_default(),
            step: Step::Planned,
            since: now.into(),
            chips: chips.iter().map(|chip| (chip.clone(), tolerated(chip))).collect(),
            name: container.name.clone(),
            on_faulty_chip: *on_faulty_chip,
            has_restart_policy: container.restart != RestartPolicy::None,
            rebooted: false,
            streams: container.streams.clone().into(),
            attempts: 0,
            not_before: None,
            last_error: None,
        })
    }

    pub fn restore(record: stored::Container) -> Self {
        Self { key: record.key.clone().into(), waits_for: None, record }
    }

    pub fn save(&self) -> stored::Container {
        self.record.clone()
    }

    pub fn name(&self) -> &str {
        &self.record.name
    }

    pub fn chips(&self) -> &BTreeMap<DeviceId, Vec<String>> {
        &self.record.chips
    }

    pub fn on_faulty_chip(&self) -> bool {
        self.record.on_faulty_chip
    }

    pub fn is_stopped(&self) -> bool {
        self.record.step == Step::Stopped
    }

    pub fn view(&self) -> TrackedContainer {
        TrackedContainer {
            key: self.key.clone(),
            name: self.record.name.clone(),
            chips: self.record.chips.keys().cloned().collect(),
            since: self.record.since.into(),
            stopped: self.is_stopped(),
            detail: self.waits_for.clone().or_else(|| self.record.last_error.clone()),
        }
    }

    fn is_due(&self, now: Moment) -> bool {
        self.record.not_before.is_none_or(|at| now >= at)
    }

    fn attempt(&mut self) -> ContainerOrder {
        self.record.attempts = self.record.attempts.saturating_add(1);
        let stored::Container { run, streams, .. } = self.record.clone();
        ContainerOrder { key: self.key.clone(), run, streams: streams.into() }
    }

    fn last_error(&self) -> &str {
        self.record.last_error.as_deref().unwrap_or("the runtime did not say why")
    }

    pub fn order_stop(
        &mut self,
        container: &HostContainer,
        timing: &Timing,
        now: Timestamp,
    ) -> Option<ContainerOrder> {
        let from_unix_ms = match self.record.step {
            _ if !self.is_due(now.at) => return None,
            Step::Stopped => return None,
            Step::Planned => now.unix_ms,
            Step::Stopping { from_unix_ms, .. } => from_unix_ms,
        };
        let limit = container.stop_grace + timing.slow_timeout();
        let unix_ms = now.unix_ms.saturating_add(limit.as_millis().try_into().unwrap_or(u64::MAX));
        let until = Timestamp { at: now.at + limit, unix_ms }.into();
        self.record.step = Step::Stopping { from_unix_ms, until };
        Some(self.attempt())
    }

    /// Set once no further stop is tried.
    pub fn stop_failure(&self) -> Option<String> {
        (!self.is_stopped() && self.record.attempts >= MAX_STOP_ATTEMPTS)
            .then(|| format!("container {} does not stop: {}", self.name(), self.last_error()))
    }

    pub fn order_start(&mut self, timing: &Timing, now: Moment) -> Option<ContainerOrder> {
        if !self.is_stopped() || !self.is_due(now) {
            return None;
        }
        let doublings = self.record.attempts.min(MAX_START_ATTEMPTS);
        self.record.not_before =
            Some(now + timing.intervals().container_listing * (1 << doublings));
        Some(self.attempt())
    }

    /// Takes the outcome of an order. `container` is from the listing that followed it.
    pub fn answered(
        &mut self,
        action: ContainerAction,
        outcome: &OrderOutcome,
        container: Option<&HostContainer>,
        timing: &Timing,
        now: Moment,
    ) -> Option<Change> {
        match (action, outcome) {
            (ContainerAction::Start, OrderOutcome::Done) => {
                Some(Change::Finished(ContainerOutcome::Restarted, None))
            }
            // The listing shows what has become of it.
            (ContainerAction::Start, OrderOutcome::Skipped) => None,
            (ContainerAction::Stop, OrderOutcome::Done) => match container {
                Some(container) if !container.running => self.note_stopped(container),
                // Its policy may have started another run, which only a listing can tell.
                None if self.record.has_restart_policy => None,
                _ => self.enter_stopped(),
            },
            (ContainerAction::Stop, OrderOutcome::Skipped) if self.record.attempts == 1 => {
                finished(ContainerOutcome::NotStopped, "it had ended or changed already")
            }
            // An earlier attempt may have stopped it.
            (ContainerAction::Stop, OrderOutcome::Skipped) => None,
            (_, OrderOutcome::Failed(why)) => {
                let pause = now + timing.intervals().container_listing;
                self.record.not_before = self.record.not_before.max(Some(pause));
                self.record.last_error = Some(why.clone());
                Some(Change::AttemptFailed(why.clone()))
            }
        }
    }

    fn note_stopped(&mut self, container: &HostContainer) -> Option<Change> {
        self.follow_restarts(container);
        self.enter_stopped()
    }

    fn enter_stopped(&mut self) -> Option<Change> {
        let record = &mut self.record;
        record.step = Step::Stopped;
        (record.attempts, record.not_before, record.last_error) = (0, None, None);
        Some(Change::Stopped)
    }

    /// A job that keeps crashing on its faulty chip has a new run each time.
    fn follow_restarts(&mut self, container: &HostContainer) {
        if let Some(run) = container.run.as_ref().filter(|_| self.record.has_restart_policy) {
            self.record.run.clone_from(run);
        }
    }

    fn has_run_again(&self, container: &HostContainer) -> bool {
        container.run.as_ref().is_some_and(|run| *run != self.record.run)
    }

    /// Takes what a listing of its runtime says of it.
    pub fn seen(
        &mut self,
        container: Option<&HostContainer>,
        in_round: bool,
        now: Timestamp,
    ) -> Option<Change> {
        let Some(container) = container else {
            return finished(ContainerOutcome::TakenOver, "it has been removed or replaced");
        };
        if self.is_stopped() {
            return self.seen_stopped(container);
        }
        self.follow_restarts(container);
        if self.has_run_again(container) {
            return finished(ContainerOutcome::TakenOver, "someone else has restarted it");
        }
        let Step::Stopping { from_unix_ms, until } = self.record.step else {
            return match container.running {
                true => None,
                false => finished(ContainerOutcome::NotStopped, "it had ended already"),
            };
        };
        let is_suspended = container.restart == RestartPolicy::Suspended;
        if container.running {
            if in_round || now.at <= until.at {
                return None;
            }
            if is_suspended {
                // A start gives it its policy back.
                self.enter_stopped();
                return None;
            }
            let why = "it is still running, and is not started again if it ends later";
            return finished(ContainerOutcome::NotStopped, why);
        }
        // No answer says that the agent's request stopped it, so the time of its end must.
        let pause = if self.record.has_restart_policy { RESTART_PAUSE_MS } else { 0 };
        let ended = container.ended_unix_ms.unwrap_or(now.unix_ms);
        if is_suspended || (from_unix_ms.saturating_sub(pause)..=until.unix_ms).contains(&ended) {
            return self.enter_stopped();
        }
        finished(ContainerOutcome::LeftStopped, "it may not have been the agent that stopped it")
    }

    fn seen_stopped(&self, container: &HostContainer) -> Option<Change> {
        let needs_policy = container.running && container.restart == RestartPolicy::Suspended;
        if needs_policy || container.is_stopped_after(&self.record.run) {
            return None;
        }
        match (self.has_run_again(container), container.running) {
            // The start worked, though its answer was lost.
            (true, _) if self.record.last_error.is_some() => {
                Some(Change::Finished(ContainerOutcome::Restarted, None))
            }
            (true, _) => finished(ContainerOutcome::TakenOver, "it has been started already"),
            (false, true) => finished(ContainerOutcome::NotStopped, "it is still running"),
            (false, false) => finished(ContainerOutcome::TakenOver, "it was told to stay stopped"),
        }
    }

    /// `unsent` says that its latest order never left the core.
    pub fn round_ended(&mut self, unsent: bool) -> Option<Change> {
        let is_untouched =
            self.record.step == Step::Planned || (unsent && self.record.attempts == 1);
        is_untouched.then_some(Change::Finished(ContainerOutcome::NotStopped, None))
    }

    /// Applies what needs no listing.
    pub fn advance(&mut self, in_round: bool, now: Moment) -> Option<Change> {
        let stored::Container { step, since, rebooted, has_restart_policy, attempts, .. } =
            self.record;
        if step == Step::Planned && !in_round {
            return self.round_ended(false);
        }
        // The reboot would have ended it anyway. The agent's stop has only kept a restart policy
        // from bringing it back.
        if rebooted && !has_restart_policy {
            let why = "the host has rebooted, and it has no restart policy";
            return finished(ContainerOutcome::LeftStopped, why);
        }
        if step == Step::Stopped && attempts >= MAX_START_ATTEMPTS && self.is_due(now) {
            let why = format!("it does not start: {}", self.last_error());
            return finished(ContainerOutcome::LeftStopped, why);
        }
        if now.since(since.at) > LONGEST_WAIT {
            let wait = self.waits_for.as_deref().unwrap_or("its runtime does not answer");
            return finished(ContainerOutcome::LeftStopped, format!("gave up after 24h; {wait}"));
        }
        None
    }
}
