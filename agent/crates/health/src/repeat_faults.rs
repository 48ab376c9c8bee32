//! The rule for repeat offenders: too many harmful faults of one code separate a chip.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_agent_model::{
    Cause, EndCondition, FaultCount, FrequencyRule, HOUR, Impact, Level, LiftedBy, Moment, Policy,
    Reason, RepeatRule, Rule, Timestamp, format_duration,
};
use npu_agent_state::health as stored;
use npu_hal::{DeviceId, FaultCode};

use crate::kept_rule::{self, Lifted};

/// A code that appears on several chips of one pod within this time is caused by the job.
const SAME_JOB_WINDOW: Duration = Duration::from_secs(30);
/// Faults are kept for the widest window that a policy can set, so that widening it sees them.
const HISTORY: Duration = HOUR.saturating_mul(720);
const MAX_THRESHOLD: usize = 50;
const MAX_CODES: usize = 256;
const MAX_PENDING: usize = 256;

#[derive(Default)]
pub struct RepeatFaults {
    /// The times of each code's faults, oldest first.
    counts: BTreeMap<FaultCode, Vec<Moment>>,
    pending: Vec<PendingFault>,
    separated: BTreeMap<FaultCode, Separation>,
}

/// A fault that is not counted until it is clear whether the job caused it.
struct PendingFault {
    code: FaultCode,
    at: Timestamp,
    /// The other chips of the pod.
    pod_peers: Vec<DeviceId>,
    caused_by_job: bool,
}

struct Separation {
    since: Timestamp,
    /// When the threshold was last reached. The release time counts from this.
    last_reached: Moment,
    rule: Option<FrequencyRule>,
}

impl Separation {
    fn rule(&self, policy: &Policy) -> Option<FrequencyRule> {
        let rule = kept_rule::in_force(self.rule, policy.repeat.map(kept_rule::of_repeat))?;
        // As with ClusterD, `enabled: false` lifts those with a release time.
        (!policy.repeat_disabled || rule.release.is_none()).then_some(rule)
    }
}

fn cause(code: FaultCode, level: Level, rule: &FrequencyRule, policy: &Policy) -> Cause {
    let what = format!("{} times within {}", rule.times, format_duration(rule.window));
    Cause::Escalation { code, level, rule: Rule::Repeat, why: policy.about(code, &what) }
}

fn reaches_threshold(times: &[Moment], rule: &RepeatRule) -> bool {
    let first = times.len().checked_sub(rule.threshold).and_then(|index| times.get(index));
    first.zip(times.last()).is_some_and(|(first, last)| last.since(*first) < rule.window)
}

impl RepeatFaults {
    /// `code` has now appeared on `peer`. Marks this chip's recent faults of that code as caused by
    /// the job if the two chips share a pod, and returns whether there were any.
    pub fn blame_job(&mut self, code: FaultCode, peer: &DeviceId, now: Moment) -> bool {
        let mut found = false;
        for fault in &mut self.pending {
            let recent = now.since(fault.at.at) <= SAME_JOB_WINDOW;
            if recent && fault.code == code && fault.pod_peers.contains(peer) {
                fault.caused_by_job = true;
                found = true;
            }
        }
        found
    }

    pub fn record(
        &mut self,
        code: FaultCode,
        pod_peers: Vec<DeviceId>,
        caused_by_job: bool,
        rule: &RepeatRule,
        now: Timestamp,
    ) {
        if pod_peers.is_empty() && !caused_by_job {
            self.count(code, rule, now);
        } else if self.pending.len() < MAX_PENDING {
            self.pending.push(PendingFault { code, at: now, pod_peers, caused_by_job });
        }
    }

    fn count(&mut self, code: FaultCode, rule: &RepeatRule, at: Timestamp) {
        if self.counts.len() >= MAX_CODES && !self.counts.contains_key(&code) {
            let stalest = self.counts.iter().min_by_key(|(_, times)| times.last());
            if let Some((&stalest, _)) = stalest {
                self.counts.remove(&stalest);
            }
        }
        let times = self.counts.entry(code).or_default();
        times.insert(times.partition_point(|earlier| *earlier <= at.at), at.at);
        times.drain(..times.len().saturating_sub(MAX_THRESHOLD));
        let has_room = self.separated.len() < MAX_CODES || self.separated.contains_key(&code);
        if reaches_threshold(times, rule) && has_room {
            self.counts.remove(&code);
            let rule = Some(kept_rule::of_repeat(*rule));
            let new = Separation { since: at, last_reached: at.at, rule };
            self.separated.entry(code).or_insert(new).last_reached = at.at;
        }
    }

    /// Returns the separations that have ended. Counts are kept while the rule is off, since that
    /// may be a mistake.
    pub fn advance(&mut self, policy: &Policy, now: Moment) -> Vec<Lifted> {
        let is_settled = |fault: &mut PendingFault| now.since(fault.at.at) > SAME_JOB_WINDOW;
        let settled: Vec<_> = self.pending.extract_if(.., is_settled).collect();
        if let Some(rule) = &policy.repeat {
            for fault in settled.into_iter().filter(|fault| !fault.caused_by_job) {
                self.count(fault.code, rule, fault.at);
            }
        }
        self.counts.retain(|_, times| times.last().is_some_and(|last| now.since(*last) < HISTORY));
        let mut lifted = Vec::new();
        self.separated.retain(|code, separation| {
            let is_due = |release| now >= separation.last_reached + release;
            let by = match separation.rule(policy) {
                None => LiftedBy::Policy,
                Some(rule) if rule.release.is_some_and(is_due) => LiftedBy::Time,
                Some(rule) => {
                    separation.rule = Some(rule);
                    return true;
                }
            };
            lifted.push((*code, by));
            false
        });
        lifted
    }

    /// Clears the counts and the separations, and returns the codes of the latter.
    pub fn release(&mut self) -> Vec<FaultCode> {
        std::mem::take(self).separated.into_keys().collect()
    }

    pub fn reasons(&self, policy: &Policy) -> Vec<Reason> {
        let mut reasons = Vec::new();
        for (&code, separation) in &self.separated {
            let Some(rule) = separation.rule(policy) else { continue };
            reasons.push(Reason {
                cause: cause(code, Level::ManuallySeparate, &rule, policy),
                impact: policy.impact(code, Level::ManuallySeparate),
                since: separation.since,
                end_condition: match rule.release {
                    Some(release) => EndCondition::Released(separation.last_reached + release),
                    None => EndCondition::OPERATOR,
                },
            });
        }
        let Some(rule) = &policy.repeat else { return reasons };
        // A job that started now would be evicted by the coming separation, so the chip is withheld.
        for (code, since) in self.likely_separations(rule) {
            reasons.push(Reason {
                cause: cause(code, Level::PreSeparate, &kept_rule::of_repeat(*rule), policy),
                impact: policy.impact(code, Level::PreSeparate).min(Impact::Withhold),
                since,
                end_condition: EndCondition::Described(
                    "becomes a separation unless the pod's other chips show it too within 30s",
                ),
            });
        }
        reasons
    }

    /// The codes that reach the threshold if their pending faults are counted, each with the time
    /// of its first pending fault.
    fn likely_separations(&self, rule: &RepeatRule) -> Vec<(FaultCode, Timestamp)> {
        let mut candidates = BTreeMap::new();
        for fault in &self.pending {
            if !fault.caused_by_job && !self.separated.contains_key(&fault.code) {
                let counted = || self.counts.get(&fault.code).cloned().unwrap_or_default();
                let (_, times) = candidates.entry(fault.code).or_insert((fault.at, counted()));
                times.push(fault.at.at);
            }
        }
        candidates.retain(|_, (_, times)| reaches_threshold(times, rule));
        candidates.into_iter().map(|(code, (since, _))| (code, since)).collect()
    }

    /// The faults that would still be in the rule's window if another came now. That includes the
    /// pending ones, until the job turns out to have caused them.
    pub fn counts(&self, policy: &Policy, now: Moment) -> Vec<FaultCount> {
        let Some(terms) = policy.repeat.map(kept_rule::of_repeat) else { return Vec::new() };
        let counted = self.counts.iter().flat_map(|(code, all)| all.iter().map(|at| (*code, *at)));
        let pending = self.pending.iter().filter(|fault| !fault.caused_by_job);
        let mut counts = BTreeMap::new();
        for (code, at) in counted.chain(pending.map(|fault| (fault.code, fault.at.at))) {
            if now.since(at) < terms.window {
                *counts.entry(code).or_insert(0) += 1;
            }
        }
        // These have a reason already, which says that the separation is coming.
        for (code, _) in policy.repeat.iter().flat_map(|rule| self.likely_separations(rule)) {
            counts.remove(&code);
        }
        let of_code =
            |(code, count)| FaultCount { code, rule: Rule::Repeat, count, terms, lasting: None };
        counts.into_iter().map(of_code).collect()
    }

    pub fn save(&self) -> stored::RepeatFaults {
        let pending = self.pending.iter().map(|fault| stored::PendingFault {
            code: fault.code,
            at: fault.at.into(),
            pod_peers: fault.pod_peers.clone(),
            caused_by_job: fault.caused_by_job,
        });
        let separated = self.separated.iter().map(|(&code, separation)| {
            let Separation { since, last_reached, rule } = *separation;
            let rule = rule.map(kept_rule::save);
            (code, stored::Separation { since: since.into(), last_reached, rule })
        });
        stored::RepeatFaults {
            counts: self.counts.clone(),
            pending: pending.collect(),
            separated: separated.collect(),
        }
    }

    pub fn restore(stored: &stored::RepeatFaults) -> Self {
        let pending = stored.pending.iter().map(|fault| PendingFault {
            code: fault.code,
            at: fault.at.into(),
            pod_peers: fault.pod_peers.clone(),
            caused_by_job: fault.caused_by_job,
        });
        let separated = stored.separated.iter().map(|(&code, separation)| {
            let stored::Separation { since, last_reached, rule } = *separation;
            let rule = rule.map(kept_rule::restore);
            (code, Separation { since: since.into(), last_reached, rule })
        });
        Self {
            counts: stored.counts.clone(),
            pending: pending.collect(),
            separated: separated.collect(),
        }
    }
}
