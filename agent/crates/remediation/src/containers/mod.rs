//! `container-recovery`: on a host without Kubernetes, stops the containers that keep a chip from
//! being reset, and starts them again afterwards.
//!
//! A round chooses the containers, stops them and waits for the ordinary reset. Each container is
//! tracked apart from the round, since one whose chip is still faulty stays stopped after it.
//!
//! ```text
//! Planned ─ on disk ─▶ Stopping ─ seen to stop ─▶ Stopped ─ its chips are fit ─▶ started
//! ```

mod round;
mod selection;
mod starting;
mod tracked;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use npu_agent_model::{
    ContainerAction, ContainerEvent, ContainerKey, ContainerListing, ContainerOrder,
    ContainerOrders, ContainerOutcome, ContainerRecovery, ContainerReport, ContainersView,
    FinishedContainer, HostContainer, Moment, Observation, Reason, Timestamp, Timing, Transition,
};
use npu_agent_state::{PersistedState, containers as stored};
use npu_hal::{DeviceId, Group};

use self::selection::Process;
use self::tracked::{Change, Tracked};
use crate::facts::NodeFacts;
use crate::node::Remediation;

/// `status` shows this many of the containers that are no longer tracked.
const MAX_FINISHED: usize = 16;

pub struct HostFacts<'a> {
    pub node: &'a NodeFacts,
    /// The node as it would be if every process on its chips had ended.
    pub emptied: &'a NodeFacts,
    /// All reasons of each chip, as they are published.
    pub reasons: BTreeMap<DeviceId, Vec<Reason>>,
    /// The evidence that the host may have a kubelet.
    pub kubelet: Option<String>,
    pub hot_reset: bool,
}

pub struct Containers {
    timing: Timing,
    scope: ContainerRecovery,
    processes: BTreeMap<DeviceId, Vec<Process>>,
    /// The latest listing, and when it came.
    listing: Option<(Moment, ContainerListing)>,
    /// Since when listings have been wanted.
    wanted_since: Option<Moment>,
    /// The chips of the groups whose round waits only for `evict-delay`.
    delayed: BTreeSet<DeviceId>,
    round: Option<stored::Round>,
    /// When the round last made progress.
    progress_at: Moment,
    tracked: Vec<Tracked>,
    /// No further orders are given until this batch is answered.
    batch: Option<Batch>,
    batches: u64,
    refusal: Option<String>,
    blocked: BTreeMap<DeviceId, String>,
    finished: Vec<FinishedContainer>,
    counts: BTreeMap<ContainerOutcome, u64>,
    events: Vec<ContainerEvent>,
}

struct Batch {
    orders: ContainerOrders,
    /// It is not published until the state of this revision is on disk.
    awaits_revision: Option<u64>,
}

impl Containers {
    pub fn restore(
        timing: Timing,
        scope: ContainerRecovery,
        state: &PersistedState,
        now: Moment,
    ) -> Self {
        Self {
            timing,
            scope,
            processes: BTreeMap::new(),
            listing: None,
            wanted_since: None,
            delayed: BTreeSet::new(),
            round: state.containers.round.clone(),
            progress_at: now,
            tracked: state.containers.tracked.iter().cloned().map(Tracked::restore).collect(),
            batch: None,
            batches: 0,
            refusal: None,
            blocked: BTreeMap::new(),
            finished: Vec::new(),
            counts: BTreeMap::new(),
            events: Vec::new(),
        }
    }

    pub fn save(&self, state: &mut PersistedState) {
        state.containers.round.clone_from(&self.round);
        state.containers.tracked = self.tracked.iter().map(Tracked::save).collect();
    }

    /// Containers that an earlier agent stopped are started again even if the setting is now off.
    pub fn is_in_use(&self) -> bool {
        self.scope != ContainerRecovery::Never
            || self.round.is_some()
            || self.wanted_since.is_some()
            || !self.tracked.is_empty()
    }

    /// Whether [`Self::advance`] has anything to decide.
    pub fn has_work(&self, facts: &NodeFacts) -> bool {
        let needs_reset =
            || facts.chips.values().any(|it| it.condition.needs_reset_since.is_some());
        self.round.is_some()
            || self.wanted_since.is_some()
            || !self.tracked.is_empty()
            || !self.blocked.is_empty()
            || (self.scope != ContainerRecovery::Never && needs_reset())
    }

    pub fn observe(&mut self, observation: &Observation) {
        if let Observation::Sample(id, Group::Processes, sample, _) = observation
            && self.scope != ContainerRecovery::Never
        {
            let listed = sample.processes.iter().flatten();
            let processes =
                listed.map(|it| Process { pid: it.pid, container: it.container.clone() });
            self.processes.insert(id.clone(), processes.collect());
        }
    }

    pub fn has_processes(&self, chip: &DeviceId) -> bool {
        self.processes.get(chip).is_some_and(|processes| !processes.is_empty())
    }

    pub fn reported(&mut self, report: ContainerReport, now: Timestamp) {
        let published = self.batch.as_ref().filter(|batch| batch.awaits_revision.is_none());
        let action = published.map(|batch| batch.orders.action);
        // Such a listing was made before the orders, and says nothing about their effect.
        if report.batch != published.map(|batch| batch.orders.number) {
            return;
        }
        if let Some(action) = action {
            self.batch = None;
            if action == ContainerAction::Stop {
                self.progress_at = now.at;
            }
            let (outcomes, listing, timing) = (&report.outcomes, &report.listing, self.timing);
            self.update(now, |tracked| {
                let (_, outcome) = outcomes.iter().find(|(key, _)| *key == tracked.key)?;
                tracked.answered(action, outcome, find(listing, &tracked.key), &timing, now.at)
            });
        }
        // The intent that waits for the disk has not been acted on, so it is no cause of an end.
        if self.batch.is_none() {
            let (listing, in_round) = (&report.listing, self.round.is_some());
            self.update(now, |tracked| {
                let is_listed = listing.answered.contains(&tracked.key.socket);
                is_listed.then(|| tracked.seen(find(listing, &tracked.key), in_round, now))?
            });
        }
        // If a late listing were kept, the next fault's reset would not wait for a new one.
        self.listing = self.wanted_since.map(|_| (now.at, report.listing));
    }

    /// Applies all that is due by `now`. It must come before [`Remediation::advance`], which it tells
    /// what resets to put off.
    pub fn advance(&mut self, remediation: &mut Remediation, host: &HostFacts, now: Timestamp) {
        self.refusal = host.kubelet.clone().or_else(|| self.kubernetes_container());
        let candidates = self.candidates(remediation, host, now.at);
        let wants_listing = host.kubelet.is_none()
            && (!self.tracked.is_empty() || candidates.values().any(Result::is_ok));
        if wants_listing {
            self.wanted_since.get_or_insert(now.at);
        } else {
            (self.wanted_since, self.listing) = (None, None);
        }

        if self.batch.as_ref().is_none_or(|batch| batch.awaits_revision.is_some()) {
            self.continue_round(remediation, host, now);
        }
        let mut blocked = BTreeMap::new();
        self.delayed.clear();
        if self.round.is_none() {
            blocked = self.begin_round(&candidates, remediation, host, now);
        }
        self.set_blocked(blocked);
        if self.batch.is_none() {
            self.start_due(host, now);
        }
        remediation.defer_resets(self.deferred_resets(host.node, now.at));
    }

    /// The containers are stopped before their chip is reset, even if none of them has a process on
    /// it, and no other group's reset makes them wait.
    fn deferred_resets(&self, facts: &NodeFacts, now: Moment) -> BTreeSet<DeviceId> {
        let chips = facts.chips.keys().cloned();
        match &self.round {
            Some(round) if self.all_stopped() => {
                chips.filter(|chip| !round.group.contains(chip)).collect()
            }
            Some(_) => chips.collect(),
            None if self.awaits_first_listing(now) => chips.collect(),
            None => self.delayed.clone(),
        }
    }

    fn awaits_first_listing(&self, now: Moment) -> bool {
        self.listing.is_none()
            && self.wanted_since.is_some_and(|since| now.since(since) < self.patience())
    }

    /// How long a round may make no progress.
    fn patience(&self) -> Duration {
        self.timing.slow_timeout()
    }

    fn current_listing(&self, now: Moment) -> Option<&ContainerListing> {
        let max_age = self.timing.intervals().container_listing + self.timing.answer_timeout;
        self.listing
            .as_ref()
            .filter(|(at, _)| now.since(*at) <= max_age)
            .map(|(_, listing)| listing)
    }

    fn kubernetes_container(&self) -> Option<String> {
        let (_, listing) = self.listing.as_ref()?;
        let found = listing.containers.iter().find(|it| it.kubernetes && it.running)?;
        Some(format!("container {} belongs to Kubernetes", found.name))
    }

    fn all_stopped(&self) -> bool {
        self.tracked.iter().all(Tracked::is_stopped)
    }

    fn set_blocked(&mut self, blocked: BTreeMap<DeviceId, String>) {
        // Processes come and go, and a new PID alone is not worth a line in the log.
        let words = |text: &String| text.replace(|it: char| it.is_ascii_digit(), "");
        for (chip, why) in &blocked {
            if self.blocked.get(chip).map(words) != Some(words(why)) {
                self.events.push(ContainerEvent::Blocked { chip: chip.clone(), why: why.clone() });
            }
        }
        self.blocked = blocked;
    }

    fn order(
        &mut self,
        action: ContainerAction,
        containers: Vec<ContainerOrder>,
        awaits_revision: Option<u64>,
    ) {
        self.batches += 1;
        let orders = ContainerOrders { number: self.batches, action, containers };
        self.batch = Some(Batch { orders, awaits_revision });
    }

    /// Applies `change` to each tracked container, and records what comes of it.
    fn update(&mut self, now: Timestamp, mut change: impl FnMut(&mut Tracked) -> Option<Change>) {
        for mut tracked in std::mem::take(&mut self.tracked) {
            let Some(change) = change(&mut tracked) else {
                self.tracked.push(tracked);
                continue;
            };
            let (key, name) = (tracked.key.clone(), tracked.name().to_owned());
            match change {
                Change::Stopped => self.events.push(ContainerEvent::Stopped { key, name }),
                Change::AttemptFailed(why) => {
                    self.events.push(ContainerEvent::AttemptFailed { key, name, why });
                }
                Change::Finished(outcome, why) => {
                    self.finish(FinishedContainer { key, name, outcome, why, at: now });
                    continue;
                }
            }
            self.tracked.push(tracked);
        }
    }

    fn finish(&mut self, finished: FinishedContainer) {
        *self.counts.entry(finished.outcome).or_default() += 1;
        self.events.push(ContainerEvent::Finished(finished.clone()));
        self.finished.retain(|earlier| earlier.key != finished.key);
        self.finished.push(finished);
        self.finished.drain(..self.finished.len().saturating_sub(MAX_FINISHED));
    }

    pub fn take_transitions(&mut self) -> Vec<Transition> {
        self.events.drain(..).map(Transition::Container).collect()
    }

    /// `kubelet` is as in [`HostFacts`]. `None` while the feature is not in use.
    pub fn view(&self, kubelet: Option<String>) -> Option<ContainersView> {
        if !self.is_in_use() && self.finished.is_empty() {
            return None;
        }
        let published = self.batch.as_ref().filter(|batch| batch.awaits_revision.is_none());
        Some(ContainersView {
            wants_listing: self.wanted_since.is_some(),
            orders: published.map(|batch| batch.orders.clone()),
            tracked: self.tracked.iter().map(Tracked::view).collect(),
            refusal: kubelet.or_else(|| self.kubernetes_container()),
            blocked: self.blocked.clone(),
            finished: self.finished.clone(),
            counts: self.counts.clone(),
        })
    }
}

fn find<'a>(listing: &'a ContainerListing, key: &ContainerKey) -> Option<&'a HostContainer> {
    listing.containers.iter().find(|container| container.key == *key)
}
