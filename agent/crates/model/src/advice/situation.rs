//! What the agent will do by itself about a chip, so that advice asks a person only for the rest.

use crate::eviction::EvictionViews;
use crate::level::Impact;
use crate::pod::{PodName, pods};
use crate::policy::Policy;
use crate::reason::Cause;
use crate::recovery::{ContainerRecovery, EvictPods, Recovery};
use crate::snapshot::ChipView;

/// The default is an idle chip, and an agent that resets nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Situation {
    pub(super) job: Job,
    pub(super) reset: Reset,
}

/// Who moves the chip's work, if it must leave.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Job {
    #[default]
    None,
    ByOperator,
    ByAgent,
}

/// Who resets the chip, if it needs that.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Reset {
    #[default]
    ByOperator,
    ByAgent,
    UnderWay,
    /// The board cannot be reset, or resets have not helped.
    Useless,
    /// Another of the chip's faults would outlast a reset.
    NotEnough,
}

impl Situation {
    /// For a code in general: a chip that has a job, and no other reason.
    pub fn in_general(policy: &Policy, recovery: &Recovery) -> Self {
        let evicts = recovery.evict_pods == EvictPods::On;
        Self {
            job: if evicts { Job::ByAgent } else { Job::ByOperator },
            reset: if policy.hot_reset { Reset::ByAgent } else { Reset::ByOperator },
        }
    }

    pub fn of(
        chip: &ChipView,
        evictions: &EvictionViews,
        policy: &Policy,
        recovery: &Recovery,
    ) -> Self {
        let reset = who_resets(chip, policy);
        let pods = pods(&chip.holders);
        let restarts_containers = recovery.container_recovery != ContainerRecovery::Never
            && matches!(reset, Reset::ByAgent | Reset::UnderWay);
        let job = if pods.is_empty() || restarts_containers {
            Job::None
        } else if recovery.evict_pods == EvictPods::On
            && pods.iter().all(|pod| is_being_evicted(pod, evictions))
        {
            Job::ByAgent
        } else {
            Job::ByOperator
        };
        Self { job, reset }
    }
}

fn who_resets(chip: &ChipView, policy: &Policy) -> Reset {
    let has = |is: fn(&Cause) -> bool| chip.reasons.iter().any(|reason| is(&reason.cause));
    let is_separated = chip.reasons.iter().any(|reason| {
        let level = reason.cause.graded().map(|(_, level)| level);
        reason.impact == Impact::Evict && level.is_some_and(|level| !level.wants_reset())
    });
    let is_cordoned = has(|cause| matches!(cause, Cause::Cordon { .. } | Cause::AnnotationCordon));
    if has(|cause| matches!(cause, Cause::Resetting(_))) {
        Reset::UnderWay
    } else if is_separated {
        Reset::NotEnough
    } else if chip.device.reset.is_none()
        || has(|cause| matches!(cause, Cause::Unrepaired { needs_help: true, .. }))
    {
        Reset::Useless
    } else if policy.hot_reset && !is_cordoned {
        Reset::ByAgent
    } else {
        Reset::ByOperator
    }
}

fn is_being_evicted(pod: &PodName, evictions: &EvictionViews) -> bool {
    let mut newest_first = evictions.pending.iter().chain(evictions.recent.iter().rev());
    newest_first.find(|view| view.eviction.pod == *pod).is_some_and(|view| view.state.is_intended())
}
