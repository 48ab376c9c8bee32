//! One pod's way off its chips: the checks that it has passed, and the refusals that it has met.

use std::collections::BTreeSet;
use std::time::Duration;

use npu_agent_model::{
    Eviction, EvictionAnswer, EvictionState, Hold, Intervals, Moment, Pod, Snapshot, Timestamp,
    abridged,
};

use crate::faults::{FaultyChips, Urgency};
use crate::group::reset_target;
use crate::pods::PodChips;

/// Kubelet reports allocatable every 10 s. A wait this long is worth an operator's attention.
const WITHDRAWAL_OVERDUE: Duration = Duration::from_secs(30);

/// Why a pod is to leave, if it is: for the most urgent of its own faulty chips, or for a reset.
pub fn grounds(
    pod: &Pod,
    known: &PodChips,
    faulty: &FaultyChips,
    snapshot: &Snapshot,
) -> Option<(Eviction, Urgency)> {
    let own = known.chips.iter().map(|id| (id, false));
    let targets = known.chips.iter().filter_map(|id| reset_target(snapshot.chip(id)?));
    let candidates = own
        .chain(targets.map(|target| (target, true)))
        .filter_map(|(id, for_reset)| Some((id, faulty.get(id)?, for_reset)));
    let (chip, fault, for_reset) = candidates.min_by_key(|(_, fault, _)| fault.urgency.rank())?;
    let leaves = known.chips.iter().filter(|id| {
        faulty.contains_key(*id)
            || (for_reset && snapshot.chip(id).and_then(reset_target) == Some(chip))
    });
    let eviction = Eviction {
        pod: pod.name.clone(),
        uid: pod.uid.clone(),
        chip: chip.clone(),
        code: fault.code.clone(),
        meaning: fault.meaning.clone(),
        for_reset,
        leaves: leaves.cloned().collect(),
    };
    Some((eviction, fault.urgency.clone()))
}

pub struct Case {
    pub eviction: Eviction,
    pub since: Timestamp,
    pub state: EvictionState,
    /// The request that the case needs now.
    pub request: Option<Request>,
    /// When a dry run last showed that the API server would allow the eviction.
    pub checked: Option<Moment>,
    /// Why the last request did not succeed, and when to try again.
    pub refusal: Option<(Hold, Moment)>,
    /// The pod has been evicted or has gone, and the watch does not show that yet.
    pub over: bool,
    /// The names of the holds that have been reported.
    pub reported: BTreeSet<&'static str>,
    failures: u32,
    withdrawing_since: Option<Moment>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Request {
    Evict,
    Check,
}

impl Case {
    pub fn new(eviction: Eviction, now: Timestamp) -> Self {
        Self {
            eviction,
            since: now,
            state: EvictionState::Checking,
            request: None,
            checked: None,
            refusal: None,
            over: false,
            reported: BTreeSet::new(),
            failures: 0,
            withdrawing_since: None,
        }
    }

    /// Whether nothing more is to be done for the pod.
    pub fn is_done(&self) -> bool {
        self.over || self.state == EvictionState::WouldEvict
    }

    /// The eviction is not justified now. If it is again later, it starts with a new check.
    pub fn stop_at(&mut self, state: EvictionState) {
        self.state = state;
        self.checked = None;
        self.withdrawing_since = None;
    }

    /// Asks for a dry run, unless a refusal is still being waited out.
    pub fn check(&mut self, now: Moment) {
        let may_ask = self.refusal.as_ref().is_none_or(|(_, retry_at)| now >= *retry_at);
        self.request = may_ask.then_some(Request::Check);
        self.state = match &self.refusal {
            Some((hold, _)) => EvictionState::Held(hold.clone()),
            None => EvictionState::Checking,
        };
    }

    pub fn await_withdrawal(&mut self, now: Moment) {
        let since = *self.withdrawing_since.get_or_insert(now);
        self.state = if now.since(since) >= WITHDRAWAL_OVERDUE {
            EvictionState::Held(Hold::StillAllocatable)
        } else {
            EvictionState::Withdrawing
        };
    }

    pub fn answered(
        &mut self,
        answer: EvictionAnswer,
        dry_run: bool,
        intervals: &Intervals,
        now: Moment,
    ) {
        let hold = match answer {
            EvictionAnswer::Accepted if dry_run => {
                self.checked = Some(now);
                self.refusal = None;
                return;
            }
            EvictionAnswer::Accepted | EvictionAnswer::Gone => {
                self.over = true;
                return;
            }
            EvictionAnswer::Budget(name) => Hold::Budget(name.as_deref().map(abridged)),
            EvictionAnswer::SeveralBudgets => Hold::SeveralBudgets,
            EvictionAnswer::Refused(why) | EvictionAnswer::Unknown(why) => {
                Hold::Failed(abridged(&why))
            }
        };
        let doubled = intervals.eviction_retry_first.saturating_mul(1 << self.failures.min(16));
        self.failures = self.failures.saturating_add(1);
        self.refusal = Some((hold, now + doubled.min(intervals.eviction_retry_longest)));
        self.checked = None;
    }
}
