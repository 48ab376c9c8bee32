//! Takes each pod that must leave through its steps, with one request to the API server at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use npu_agent_model::{
    EvictPods, EvictionAnswer, EvictionAttempt, EvictionState, EvictionView, EvictionViews, Hold,
    Moment, Permit, PermitNeed, PodName, Pods, Recovery, Snapshot, Timestamp, Timing, Transition,
    WantedConditions,
};
use npu_hal::DeviceId;

use crate::case::{Case, Request, grounds};
use crate::faults::{Confirm, Delays, FaultyChips, Urgency};
use crate::gate::Gate;
use crate::group::wait_for_group;
use crate::history::History;
use crate::pods::{KnownPods, Listing};

/// Longer than the task that sends a request waits for its answer.
const ANSWER_LIMIT: Duration = Duration::from_secs(20);

pub struct Evictions {
    timing: Timing,
    recovery: Recovery,
    pods: KnownPods,
    withdrawn: BTreeSet<DeviceId>,
    delays: Delays,
    gate: Gate,
    /// By UID.
    cases: BTreeMap<String, Case>,
    /// The request that has not been answered, and when it was first published.
    outstanding: Option<(EvictionAttempt, Moment)>,
    attempts: u64,
    permit_uses: u64,
    history: History,
}

/// What one step adds to the core's output.
pub struct Decided {
    pub evictions: EvictionViews,
    pub conditions: WantedConditions,
    pub permit_need: PermitNeed,
    pub transitions: Vec<Transition>,
}

impl Evictions {
    pub fn new(timing: Timing, recovery: Recovery) -> Self {
        Self {
            timing,
            recovery,
            pods: KnownPods::default(),
            withdrawn: BTreeSet::new(),
            delays: Delays::default(),
            gate: Gate::default(),
            cases: BTreeMap::new(),
            outstanding: None,
            attempts: 0,
            permit_uses: 0,
            history: History::default(),
        }
    }

    pub fn set_watched(&mut self, pods: Pods) {
        self.pods.set_watched(pods);
    }

    /// Whether anything depends on the chips of these pods.
    pub fn needs_listing(&self, pods: &Pods) -> bool {
        self.recovery.evict_pods != EvictPods::Off
            || pods.values().any(|pod| pod.readiness_gate.is_some())
    }

    /// `before` is what the watch showed before kubelet was asked.
    pub fn set_listing(&mut self, before: &Pods, listing: &Listing) {
        self.pods.set_listing(before, listing);
    }

    /// No pod's chips are certain until the next [`Self::set_listing`].
    pub fn doubt_listing(&mut self) {
        self.pods.doubt_all();
    }

    /// The ids of the pod with this UID now stand for other chips than they seemed to.
    pub fn forget_chips_of(&mut self, uid: &str) {
        self.pods.forget(uid);
    }

    pub fn set_withdrawn(&mut self, chips: BTreeSet<DeviceId>) {
        self.withdrawn = chips;
    }

    /// Why the pod that kubelet lists under this name would never be evicted. `None` also for a pod
    /// that has begun to end.
    pub fn why_spared(&self, pod: &PodName) -> Option<String> {
        self.pods.why_spared(pod)
    }

    pub fn answered(&mut self, attempt: &EvictionAttempt, answer: EvictionAnswer, now: Timestamp) {
        let awaited = self.outstanding.take_if(|(sent, _)| sent.number == attempt.number).is_some();
        let evicted = !attempt.dry_run && answer == EvictionAnswer::Accepted;
        // A pod that was evicted is recorded however late the answer is.
        if !awaited && !evicted {
            return;
        }
        if evicted {
            self.history.evicted(&attempt.eviction, now);
        }
        if evicted || (!attempt.dry_run && matches!(answer, EvictionAnswer::Unknown(_))) {
            self.permit_uses += 1;
        }
        if let Some(case) = self.cases.get_mut(&attempt.eviction.uid) {
            case.answered(answer, attempt.dry_run, &self.timing.intervals(), now.at);
        }
    }

    /// Applies all that is due by `now`. `snapshot` has the chips' verdicts.
    pub fn advance(
        &mut self,
        snapshot: &Snapshot,
        confirm: Confirm,
        permit: &Permit,
        now: Timestamp,
    ) -> Decided {
        let faulty = self.delays.advance(snapshot, confirm, self.recovery.evict_delay, now.at);
        let conditions = self.gate.advance(&self.pods, &faulty, snapshot, &self.timing, now.at);
        let (mut wanted, mut attempt) = (false, None);
        if self.recovery.evict_pods != EvictPods::Off {
            self.expire_request(now);
            self.update_cases(&faulty, snapshot, permit, now);
            wanted = self.advance_checked_cases(snapshot, permit, now);
            self.report_holds();
            attempt = self.next_attempt(now.at);
            // Until the answer comes, it is not known whether the permit has been used.
            wanted |= self.outstanding.as_ref().is_some_and(|(sent, _)| !sent.dry_run);
        }
        Decided {
            evictions: self.views(attempt),
            conditions,
            permit_need: PermitNeed { wanted, uses: self.permit_uses },
            transitions: std::mem::take(&mut self.history.transitions),
        }
    }

    /// The times at which something may become due with no input.
    pub fn deadlines(&self) -> impl Iterator<Item = Moment> {
        let retries = self.cases.values().filter_map(|case| Some(case.refusal.as_ref()?.1));
        retries.chain(self.outstanding.as_ref().map(|(_, since)| *since + ANSWER_LIMIT))
    }

    fn expire_request(&mut self, now: Timestamp) {
        if let Some((attempt, since)) = &self.outstanding
            && now.at.since(*since) >= ANSWER_LIMIT
        {
            let answer = EvictionAnswer::Unknown("no answer from the API server".to_owned());
            self.answered(&attempt.clone(), answer, now);
        }
    }

    /// A check from before this is made again before the pod is evicted.
    fn checked_from(&self, now: Moment) -> Moment {
        now - self.timing.intervals().eviction_retry_longest.max(ANSWER_LIMIT)
    }

    /// Opens and closes cases, and takes each as far as its check.
    fn update_cases(
        &mut self,
        faulty: &FaultyChips,
        snapshot: &Snapshot,
        permit: &Permit,
        now: Timestamp,
    ) {
        let checked_from = self.checked_from(now.at);
        let mut earlier = std::mem::take(&mut self.cases);
        for pod in self.pods.live() {
            let case = earlier.remove(&pod.uid);
            let known = self.pods.chips_of(pod);
            let Some((eviction, urgency)) =
                known.and_then(|known| grounds(pod, known, faulty, snapshot))
            else {
                if let Some(case) = case.filter(|case| !case.over) {
                    self.history.called_off(case.eviction);
                }
                continue;
            };
            let mut case = case.unwrap_or_else(|| Case::new(eviction.clone(), now));
            case.request = None;
            if !case.is_done() {
                case.eviction = eviction;
                let is_current = known.is_some_and(|known| known.current);
                let is_outdated = |at| at < checked_from && permit.is_granted(now.at);
                match (self.pods.spared(pod), urgency) {
                    (Some(why), _) => case.stop_at(EvictionState::Held(Hold::Spared(why))),
                    (_, Urgency::Held(hold)) => case.stop_at(EvictionState::Held(hold)),
                    _ if !is_current => case.stop_at(EvictionState::Held(Hold::Unattributed)),
                    (_, Urgency::Delayed(until)) => case.stop_at(EvictionState::Delayed(until)),
                    _ if case.checked.is_none_or(is_outdated) => case.check(now.at),
                    _ => {}
                }
            }
            self.cases.insert(pod.uid.clone(), case);
        }
    }

    /// Takes the cases that have passed their check through the later steps. Returns whether any
    /// needs a permit. One that a budget blocks never gets here, and so holds no other node up.
    fn advance_checked_cases(
        &mut self,
        snapshot: &Snapshot,
        permit: &Permit,
        now: Timestamp,
    ) -> bool {
        let granted = permit.is_granted(now.at);
        // Checks are repeated only under a permit, so their age must not stand in the way of one.
        let checked_from = granted.then(|| self.checked_from(now.at));
        let for_reset = self.cases.values().filter(|case| case.eviction.for_reset);
        let targets: BTreeSet<_> = for_reset.map(|case| case.eviction.chip.clone()).collect();
        let mut group_waits = BTreeMap::new();
        for target in targets {
            let wait = wait_for_group(&target, snapshot, &self.pods, &self.cases, checked_from);
            group_waits.extend(wait.map(|wait| (target, wait)));
        }
        let mut wanted = false;
        for case in self.cases.values_mut().filter(|case| case.checked.is_some() && !case.is_done())
        {
            let eviction = &case.eviction;
            let group_wait = group_waits.get(&eviction.chip).filter(|_| eviction.for_reset);
            if case.request.is_some() {
                wanted = true;
            } else if let Some(wait) = group_wait {
                case.state = wait.clone();
            } else if !eviction.leaves.iter().all(|chip| self.withdrawn.contains(chip)) {
                case.await_withdrawal(now.at);
            } else if !granted {
                wanted = true;
                case.state = match permit {
                    Permit::Refused(why) => EvictionState::Held(Hold::Limit(why.clone())),
                    _ => EvictionState::AwaitingPermit,
                };
            } else if self.recovery.evict_pods == EvictPods::On {
                wanted = true;
                case.state = EvictionState::Evicting;
                case.request = Some(Request::Evict);
            } else {
                self.permit_uses += 1;
                self.history.would_evict(eviction, now);
                case.state = EvictionState::WouldEvict;
            }
        }
        wanted
    }

    fn report_holds(&mut self) {
        for case in self.cases.values_mut().filter(|case| !case.over) {
            if let Some(hold) = case.state.hold()
                && case.reported.insert(hold.name())
            {
                self.history.held(&case.eviction, hold);
            }
        }
    }

    fn next_attempt(&mut self, now: Moment) -> Option<EvictionAttempt> {
        let is_justified = |attempt: &EvictionAttempt| {
            let request = if attempt.dry_run { Request::Check } else { Request::Evict };
            self.cases.get(&attempt.eviction.uid).is_some_and(|case| case.request == Some(request))
        };
        // An eviction that is taken back may have been sent already, so its answer is still awaited.
        self.outstanding.take_if(|(sent, _)| sent.dry_run && !is_justified(sent));
        if self.outstanding.is_none() {
            let requests = self.cases.values().filter_map(|case| Some((case.request?, case)));
            let (request, case) = requests.min_by_key(|(request, _)| *request)?;
            self.attempts += 1;
            let attempt = EvictionAttempt {
                number: self.attempts,
                dry_run: request == Request::Check,
                eviction: case.eviction.clone(),
            };
            self.outstanding = Some((attempt, now));
        }
        self.outstanding.as_ref().map(|(sent, _)| sent).filter(|sent| is_justified(sent)).cloned()
    }

    fn views(&self, attempt: Option<EvictionAttempt>) -> EvictionViews {
        let view = |case: &Case| EvictionView {
            eviction: case.eviction.clone(),
            state: case.state.clone(),
            since: case.since,
        };
        let mut pending: Vec<_> = self.cases.values().filter(|case| !case.over).map(view).collect();
        pending.sort_by(|one, other| one.eviction.pod.cmp(&other.eviction.pod));
        EvictionViews {
            pending,
            recent: self.history.recent.clone(),
            attempt,
            counts: self.history.counts.clone(),
        }
    }
}
