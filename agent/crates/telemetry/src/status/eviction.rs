//! The evictions that are under way, held back or recent, as a status shows them.

use std::time::Duration;

use npu_agent_engine::clock::rfc3339;
use npu_agent_model::{
    EvictPods, EvictionState, EvictionView, EvictionViews, Moment, PodName, format_duration,
};
use serde::{Deserialize, Serialize};

/// A pod that the agent has [evicted](eviction.md), is about to evict, or cannot evict.
#[derive(Serialize, Deserialize)]
pub struct Eviction {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub pod: String,
    /// The pod's UID.
    pub uid: String,
    /// The faulty chip.
    pub chip: String,
    /// The fault code that makes the chip faulty.
    pub code: String,
    /// Whether the pod is on healthy chips, and is to leave so that `chip` can be reset.
    pub for_reset: bool,
    /// `delayed`, `checking`, `withdrawing`, `awaiting-permit` or `evicting` on the way to
    /// `evicted`; `would-evict` in a dry run; or `held` if the eviction is blocked.
    pub state: String,
    /// [What blocks the eviction](eviction.md#when-a-pod-is-not-evicted), if `state` is `held`.
    pub hold: Option<String>,
    /// Whether the agent has evicted the pod or keeps trying to. If not, moving the pod is left to
    /// you.
    pub automatic: bool,
    /// The state, in words.
    pub detail: String,
    /// When the pod reached this state, in RFC 3339 form.
    pub since: String,
    /// The time since then.
    pub age_seconds: u64,
}

impl Eviction {
    /// Those that are pending, and then the recent ones, newest first.
    pub(super) fn all(views: &EvictionViews, mode: EvictPods, now: Moment) -> Vec<Self> {
        let is_pending = |recent: &EvictionView| {
            views.pending.iter().any(|pending| pending.eviction.uid == recent.eviction.uid)
        };
        let recent = views.recent.iter().rev().filter(|view| !is_pending(view));
        views.pending.iter().chain(recent).map(|view| Self::new(view, mode, now)).collect()
    }

    fn new(view: &EvictionView, mode: EvictPods, now: Moment) -> Self {
        let EvictionView { eviction, state, since } = view;
        Self {
            namespace: eviction.pod.namespace.clone(),
            pod: eviction.pod.name.clone(),
            uid: eviction.uid.clone(),
            chip: eviction.chip.to_string(),
            code: eviction.code.clone(),
            for_reset: eviction.for_reset,
            state: state.name().to_owned(),
            hold: state.hold().map(|hold| hold.name().to_owned()),
            automatic: mode == EvictPods::On && state.is_intended(),
            detail: describe(view, mode, now),
            since: rfc3339(*since),
            age_seconds: now.since(since.at).as_secs(),
        }
    }

    pub(crate) fn is_of(&self, pod: &PodName) -> bool {
        self.namespace == pod.namespace && self.pod == pod.name
    }

    pub(crate) fn line(&self) -> String {
        let Self { namespace, pod, chip, code, detail, .. } = self;
        let relation = if self.for_reset { "for a reset of" } else { "on" };
        format!("{namespace}/{pod}, {relation} {chip} ({code}): {detail}")
    }
}

fn describe(view: &EvictionView, mode: EvictPods, now: Moment) -> String {
    match &view.state {
        EvictionState::Delayed(until) => {
            // Rounded up to a whole second.
            let left = format_duration(until.since(now) + Duration::from_millis(999));
            let verb = if mode == EvictPods::On { "will" } else { "would" };
            format!("{verb} be evicted in {left} if the fault lasts")
        }
        EvictionState::Checking => "asking the API server whether it may be evicted".to_owned(),
        EvictionState::Withdrawing => {
            "waiting for the cluster to stop counting the chip".to_owned()
        }
        EvictionState::AwaitingPermit => "checking the cluster's limits".to_owned(),
        EvictionState::Evicting => "being evicted".to_owned(),
        EvictionState::Evicted => {
            format!("evicted {} ago", format_duration(now.since(view.since.at)))
        }
        EvictionState::WouldEvict => {
            "would have been evicted, but evict-pods is dry-run".to_owned()
        }
        EvictionState::Held(hold) if view.state.is_intended() => format!("not evicted yet: {hold}"),
        EvictionState::Held(hold) => format!("not evicted: {hold}"),
    }
}
