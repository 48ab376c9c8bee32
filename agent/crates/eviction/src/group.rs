//! Emptying a reset group. A pod on healthy chips goes only if all of the group's pods can, since
//! one that stays would block the reset, and the others would have gone for nothing.

use std::collections::{BTreeMap, BTreeSet};

use npu_agent_model::{Cause, ChipView, EvictionState, Hold, Moment, PodName, Snapshot};
use npu_hal::DeviceId;

use crate::case::Case;
use crate::pods::KnownPods;

/// The chip for whose reset this chip's pods are to be evicted.
pub fn reset_target(chip: &ChipView) -> Option<&DeviceId> {
    chip.reasons.iter().find_map(|reason| match &reason.cause {
        Cause::Emptying { target, evicts: true } => Some(target),
        _ => None,
    })
}

/// What a pod on the group of `target` must wait for. `None` if every pod there has passed a check,
/// none of those is from before `checked_from`, and the pods on `target` itself have ended.
pub fn wait_for_group(
    target: &DeviceId,
    snapshot: &Snapshot,
    pods: &KnownPods,
    cases: &BTreeMap<String, Case>,
    checked_from: Option<Moment>,
) -> Option<EvictionState> {
    let group = snapshot.chips.iter().filter(|chip| reset_target(chip) == Some(target));
    let names: BTreeSet<_> = group.flat_map(|chip| pods.listed_on(&chip.device.id)).collect();
    let stays = |name: &PodName, why: String| {
        Some(EvictionState::Held(Hold::Group(format!("pod {name} stays, since {why}"))))
    };
    let mut wait = None;
    for name in names {
        if let Some(why) = pods.why_spared(name) {
            return stays(name, why);
        }
        let Some(pod) = pods.named(name).filter(|pod| !pod.is_ending()) else { continue };
        let Some(case) = cases.get(&pod.uid) else {
            return stays(name, Hold::Unattributed.to_string());
        };
        if case.is_done() || case.checked.is_some_and(|at| Some(at) >= checked_from) {
            continue;
        }
        match (&case.state, case.checked) {
            (EvictionState::Held(hold), None) => return stays(name, hold.to_string()),
            _ => wait = Some(EvictionState::Checking),
        }
    }
    // A pod can hang in the driver of a faulty chip as it ends, and would then block the reset.
    let is_still_there = |name: &&PodName| {
        let pod = pods.named(name).filter(|pod| !pod.finished);
        let case = pod.and_then(|pod| cases.get(&pod.uid));
        pod.is_some() && case.is_none_or(|case| case.state != EvictionState::WouldEvict)
    };
    let remaining = pods.listed_on(target).iter().find(is_still_there);
    wait.or_else(|| {
        let why = format!("pod {} has yet to leave {target}", remaining?);
        Some(EvictionState::Held(Hold::Group(why)))
    })
}
