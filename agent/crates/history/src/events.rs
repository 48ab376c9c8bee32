//! The entries for what the core decides.

use std::time::Duration;

use npu_agent_engine::Decision;
use npu_agent_model::{
    Cause, ChipView, CommandOutcome, ContainerEvent, EndCondition, Eviction, LiftedBy, Moment,
    Reason, ReleaseEffect, ResetCommand, ResetOutcome, Rule, Snapshot, Timestamp, Transition,
    format_duration, pods,
};
use npu_hal::{DeviceId, ResetChannel};

use crate::entry::{Entry, MAX_LISTED, bounded, kind};
use crate::record::Present;

/// The present readings say little about a fault that is older than this when it is first seen.
const MAX_RECORDING_DELAY: Duration = Duration::from_secs(120);
/// A pod that is listed this soon after the agent's start may have been running before it.
const FIRST_LISTING: Duration = Duration::from_secs(30);

/// The chip's pods and reasons. `before` is its slot in the last snapshot, and `started` is when
/// the agent started.
pub fn present(
    chip: &ChipView,
    before: Option<&ChipView>,
    started: Moment,
    now: Timestamp,
) -> Vec<Present> {
    let pods: Vec<_> = pods(&chip.holders).iter().map(|pod| bounded(&pod.to_string())).collect();
    let mut all = Vec::new();
    for pod in &pods {
        let entry = Entry { pods: vec![pod.clone()], ..Entry::new(kind::POD, None, "") };
        all.push(Present {
            entry: Entry { unix_ms: now.unix_ms, ongoing: true, ..entry },
            may_be_old: now.at.since(started) < FIRST_LISTING,
            clearing: false,
            occurrences: None,
            wants_recording: false,
        });
    }
    // Every chip is unchecked at every start.
    let mut reasons: Vec<_> =
        chip.reasons.iter().filter(|reason| reason.cause != Cause::Unchecked).collect();
    // A separation follows the fault that caused it.
    reasons
        .sort_by_key(|reason| (reason.since.at, matches!(reason.cause, Cause::Escalation { .. })));
    let listed = &pods[..pods.len().min(MAX_LISTED)];
    for reason in reasons {
        let occurrences = before.and_then(|before| occurrences(reason, before, chip));
        all.push(Present { occurrences, ..of_reason(reason, listed, started, now.at) });
    }
    all
}

/// How often a fault has occurred between two snapshots. A code can come and go many times while
/// its reason stays. The core counts that by level, so this is known only for a level's one fault.
fn occurrences(reason: &Reason, before: &ChipView, now: &ChipView) -> Option<u64> {
    let level_of = |reason: &Reason| match reason.cause {
        Cause::Fault { level, .. } => Some(level),
        _ => None,
    };
    let level = level_of(reason)?;
    let is_alone = now.reasons.iter().filter(|other| level_of(other) == Some(level)).count() == 1;
    now.faults[level as usize].checked_sub(before.faults[level as usize]).filter(|_| is_alone)
}

fn of_reason(reason: &Reason, pods: &[String], started: Moment, now: Moment) -> Present {
    let Reason { cause, impact, since, end_condition } = reason;
    let (code, level) = cause.coded().unzip();
    let entry = Entry {
        unix_ms: since.unix_ms,
        ongoing: true,
        code: code.as_deref().map(bounded),
        level: level.map(|level| level.name().to_owned()),
        impact: Some(impact.name().to_owned()),
        pods: pods.to_vec(),
        ..Entry::new(kind::REASON, Some(cause.kind()), &cause.detailed())
    };
    // The faults that were counted have their own readings.
    let is_counted = matches!(cause, Cause::Escalation { rule, .. } if *rule != Rule::Duration);
    let is_new = now.since(since.at) < MAX_RECORDING_DELAY;
    Present {
        wants_recording: entry.is_fault() && !is_counted && is_new,
        may_be_old: since.at < started,
        occurrences: None,
        clearing: matches!(end_condition, EndCondition::Settles(_)),
        entry,
    }
}

/// What has no duration, and so cannot be seen in a snapshot.
pub fn happened(decision: &Decision) -> Vec<(DeviceId, Entry)> {
    let mut found = Vec::new();
    for transition in decision.transitions.iter() {
        if let Some((chips, entry)) = of_transition(transition, &decision.snapshot) {
            found.extend(chips.into_iter().map(|chip| (chip, entry.clone())));
        }
    }
    if let Some(ResetCommand { target, group, channel }) = &decision.reset {
        let channel = if *channel == ResetChannel::InBand { "in band" } else { "out of band" };
        let text = format!("a reset was issued {channel}, to repair {target}");
        let entry = Entry::new(kind::RESET, Some("issued"), &text);
        found.extend(group.iter().map(|chip| (chip.clone(), entry.clone())));
    }
    found
}

fn of_transition(transition: &Transition, snapshot: &Snapshot) -> Option<(Vec<DeviceId>, Entry)> {
    let one = |chip: &DeviceId, kind, name, text: &str| {
        Some((vec![chip.clone()], Entry::new(kind, Some(name), text)))
    };
    match transition {
        Transition::ResetEnded { chip, outcome } => {
            let (name, text) = match outcome {
                ResetOutcome::Succeeded => ("succeeded", "the reset succeeded"),
                ResetOutcome::Failed => ("failed", "the reset failed"),
                ResetOutcome::CalledOff => ("called-off", "the reset was called off"),
            };
            one(chip, kind::RESET, name, text)
        }
        Transition::HoldEnded { chip, why } => {
            let text = format!("its group is no longer being emptied for a reset: {why}");
            one(chip, kind::RESET, "hold-ended", &text)
        }
        Transition::TestEnded { chip, result } => {
            let (name, duration) = (result.outcome.name(), format_duration(result.duration));
            one(chip, kind::TEST, name, &format!("{name} after {duration}: {}", result.summary))
        }
        Transition::TestDropped(chip) => {
            one(chip, kind::TEST, "dropped", "not tested, since acceptance-test is off")
        }
        Transition::OperatorActed(outcome) => {
            let (chip, name, text) = of_command(outcome)?;
            one(chip, kind::OPERATOR, name, text)
        }
        Transition::SeparationLifted { chip, code, by } => {
            let text = match by {
                LiftedBy::Operator => "an operator lifted the separation",
                LiftedBy::Time => "the separation's time was over",
                LiftedBy::Policy => "the separation's rule was switched off",
            };
            let entry = Entry::new(kind::LIFTED, Some(by.into()), text);
            Some((vec![chip.clone()], Entry { code: Some(code.to_string()), ..entry }))
        }
        Transition::Evicted(eviction) => Some(of_eviction(eviction, "evicted", "evicted")),
        Transition::WouldEvict(eviction) => {
            Some(of_eviction(eviction, "would-evict", "not evicted, since this is a dry run"))
        }
        Transition::EvictionHeld(eviction, hold) => {
            Some(of_eviction(eviction, "held", &format!("blocked: {hold}")))
        }
        Transition::EvictionCalledOff(eviction) => {
            Some(of_eviction(eviction, "called-off", "called off"))
        }
        Transition::Container(ContainerEvent::Stopped { key, name }) => {
            let mut tracked = snapshot.containers.as_ref()?.tracked.iter();
            let chips = tracked.find(|container| container.key == *key)?.chips.clone();
            let text = format!("container {name} was stopped for a reset");
            Some((chips, Entry::new(kind::CONTAINERS, Some("stopped"), &text)))
        }
        _ => None,
    }
}

/// `None` for a command that changed nothing.
fn of_command(outcome: &CommandOutcome) -> Option<(&DeviceId, &'static str, &'static str)> {
    Some(match outcome {
        CommandOutcome::Cordoned { chip, .. } => (chip, "cordon", "cordoned"),
        CommandOutcome::Forgotten { chip } => (chip, "forget", "released while it was missing"),
        CommandOutcome::TestScheduled { chip } => (chip, "test", "asked for an acceptance test"),
        CommandOutcome::ResetScheduled { chip, .. } => (chip, "reset", "asked for a reset"),
        CommandOutcome::Released { chip, effect, .. } => match effect {
            ReleaseEffect::WasNotCordoned => return None,
            ReleaseEffect::Uncordoned => (chip, "uncordon", "uncordoned"),
            ReleaseEffect::WasNotSeparated => (chip, "release", "cleared its counts"),
            ReleaseEffect::TestWaived => (chip, "release", "released without its acceptance test"),
            ReleaseEffect::Released | ReleaseEffect::ReleasedToTest => {
                (chip, "release", "released, and cleared its counts")
            }
        },
    })
}

/// The entry goes to the faulty chip, and to those that the pod must leave because of it.
fn of_eviction(eviction: &Eviction, name: &str, text: &str) -> (Vec<DeviceId>, Entry) {
    let Eviction { pod, chip, code, for_reset, leaves, .. } = eviction;
    let mut chips = vec![chip.clone()];
    chips.extend(leaves.iter().filter(|other| *other != chip).cloned());
    let purpose = if *for_reset { "to reset" } else { "for the fault of" };
    let entry = Entry::new(kind::EVICTION, Some(name), &format!("{text} ({purpose} {chip})"));
    (chips, Entry { code: Some(bounded(code)), pods: vec![bounded(&pod.to_string())], ..entry })
}
