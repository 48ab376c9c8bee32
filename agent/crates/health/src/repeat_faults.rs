//! Repeat offenders: too many harmful faults of one code separate a chip.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_hal::{DeviceId, FaultCode};
use serde::{Deserialize, Serialize};

use super::policy::{HOUR, RepeatRule};
use super::{Cause, Impact, Level, Moment, Policy, Reason, Rule, Timestamp, EndCondition, format_duration};

/// A code that hits several chips of one pod within this is the job's doing.
pub const SHARED_WINDOW: Duration = Duration::from_secs(30);
/// The widest window, so that widening it sees older faults.
const HISTORY: Duration = HOUR.saturating_mul(720);
const MAX_THRESHOLD: usize = 50;
const MAX_CODES: usize = 256;
const MAX_PENDING: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RepeatFaults {
    counts: BTreeMap<FaultCode, Vec<Moment>>,
    pending: Vec<Pending>,
    separated: BTreeMap<FaultCode, Separation>,
}

/// A fault that may yet prove to be the job's doing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Pending {
    code: FaultCode,
    at: Timestamp,
    /// The pod's other chips.
    fellows: Vec<DeviceId>,
    excused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Separation {
    since: Timestamp,
    last_reached: Moment,
}

fn reaches(times: &[Moment], rule: &RepeatRule) -> bool {
    let first = times.len().checked_sub(rule.threshold).and_then(|at| times.get(at));
    first.zip(times.last()).is_some_and(|(first, last)| last.since(*first) < rule.window)
}

impl RepeatFaults {
    /// Excuses this chip's recent faults of a code that has now hit `other` too. Says if it had any.
    pub fn share(&mut self, code: FaultCode, other: &DeviceId, now: Moment) -> bool {
        let recent = self.pending.iter_mut().filter(|it| now.since(it.at.at) <= SHARED_WINDOW);
        let shared = recent.filter(|it| it.code == code && it.fellows.contains(other));
        shared.map(|it| it.excused = true).count() > 0
    }

    pub fn charge(
        &mut self,
        code: FaultCode,
        fellows: Vec<DeviceId>,
        excused: bool,
        rule: &RepeatRule,
        now: Timestamp,
    ) {
        if fellows.is_empty() && !excused {
            self.count(code, rule, now);
        } else if self.pending.len() < MAX_PENDING {
            self.pending.push(Pending { code, at: now, fellows, excused });
        }
    }

    fn count(&mut self, code: FaultCode, rule: &RepeatRule, at: Timestamp) {
        if self.counts.len() >= MAX_CODES && !self.counts.contains_key(&code) {
            let stalest =
                self.counts.iter().min_by_key(|(_, times)| times.last()).map(|(code, _)| *code);
            self.counts.retain(|code, _| Some(*code) != stalest);
        }
        let times = self.counts.entry(code).or_default();
        times.insert(times.partition_point(|earlier| *earlier <= at.at), at.at);
        times.drain(..times.len().saturating_sub(MAX_THRESHOLD));
        if reaches(times, rule)
            && (self.separated.len() < MAX_CODES || self.separated.contains_key(&code))
        {
            self.counts.remove(&code);
            let separation = Separation { since: at, last_reached: at.at };
            self.separated.entry(code).or_insert(separation).last_reached = at.at;
        }
    }

    pub fn advance(&mut self, policy: &Policy, now: Moment) {
        let Some(rule) = &policy.repeat else { return *self = Self::default() };
        let due: Vec<_> =
            self.pending.extract_if(.., |it| now.since(it.at.at) > SHARED_WINDOW).collect();
        for offence in due.into_iter().filter(|it| !it.excused) {
            self.count(offence.code, rule, offence.at);
        }
        self.counts.retain(|_, times| times.last().is_some_and(|last| now.since(*last) < HISTORY));
        self.separated
            .retain(|_, it| rule.release.is_none_or(|after| now < it.last_reached + after));
    }

    pub fn age_counts(&mut self, by: Duration) {
        self.counts.values_mut().flatten().for_each(|at| *at = *at - by);
    }

    pub fn reasons(&self, policy: &Policy) -> Vec<Reason> {
        let Some(rule) = &policy.repeat else { return Vec::new() };
        let reason = |code, level, limit: Impact, since, end_condition| {
            let what = format!("{} times within {}", rule.threshold, format_duration(rule.window));
            let cause = Cause::Escalation {
                code,
                level,
                rule: Rule::Repeat,
                why: policy.about(code, &what),
            };
            Reason { cause, impact: policy.impact(code, level).min(limit), since, end_condition }
        };
        let separated = self.separated.iter().map(|(&code, it)| {
            let end_condition = rule
                .release
                .map_or(EndCondition::OPERATOR, |after| EndCondition::Released(it.last_reached + after));
            reason(code, Level::ManuallySeparate, Impact::Evict, it.since, end_condition)
        });
        // A job that landed meanwhile would be evicted by the separation, so none may.
        let mut likely = BTreeMap::<_, (Timestamp, Vec<_>)>::new();
        for it in
            self.pending.iter().filter(|it| !it.excused && !self.separated.contains_key(&it.code))
        {
            let counted = || (it.at, self.counts.get(&it.code).cloned().unwrap_or_default());
            likely.entry(it.code).or_insert_with(counted).1.push(it.at.at);
        }
        let likely = likely.into_iter().filter(|(_, (_, times))| reaches(times, rule)).map(
            |(code, (since, _))| {
                let end_condition = EndCondition::Described(
                    "becomes a separation unless the pod's other chips show it too within 30s",
                );
                reason(code, Level::PreSeparate, Impact::Withhold, since, end_condition)
            },
        );
        separated.chain(likely).collect()
    }
}
