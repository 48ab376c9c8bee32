//! Frequency and duration rules, which raise a code above its own level.
//!
//! Levels and times are looked up in the current policy, so changing a rule changes what it has
//! raised. [`kept_rule::in_force`] has the exceptions.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_agent_model::{
    Cause, EndCondition, FaultCount, FrequencyRule, HOUR, LiftedBy, Moment, Policy, Reason, Rule,
    Timestamp, format_duration,
};
use npu_agent_state::health as stored;
use npu_hal::FaultCode;

use crate::faults::Faults;
use crate::kept_rule::{self, Lifted};

/// The most occurrences that a rule can ask for.
const MAX_TIMES: usize = 100;
/// The widest window that a rule can have. Counts are kept this long after their rule is removed,
/// since that may be a mistake.
const MAX_WINDOW: Duration = HOUR.saturating_mul(240);
/// Rules wait for strictly longer than their times.
const JUST_OVER: Duration = Duration::from_millis(1);
const AFTER_CLEARING: EndCondition =
    EndCondition::Described("its clock starts when the fault clears");

#[derive(Default)]
pub struct Escalations {
    /// The recent occurrences of each code that has a frequency rule.
    counts: BTreeMap<FaultCode, Vec<Moment>>,
    /// The codes that a frequency rule has raised.
    frequent: BTreeMap<FaultCode, Raised>,
    /// The codes that a duration rule has raised.
    lasting: BTreeMap<FaultCode, Raised>,
}

#[derive(Clone, Copy)]
struct Raised {
    since: Timestamp,
    /// When the fault last cleared.
    quiet_since: Option<Moment>,
    /// The frequency rule that it is under.
    rule: Option<FrequencyRule>,
}

impl Raised {
    fn new(since: Timestamp) -> Self {
        Self { since, quiet_since: None, rule: None }
    }

    fn frequency_rule(&self, code: FaultCode, policy: &Policy) -> Option<FrequencyRule> {
        kept_rule::in_force(self.rule, policy.frequency.get(&code).copied())
    }

    /// When it ends, if the fault has cleared and the rule releases it after some time.
    fn end(&self, release_after: Option<Duration>) -> Option<Moment> {
        Some(self.quiet_since? + release_after? + JUST_OVER)
    }

    fn has_ended(&self, release_after: Option<Duration>, now: Moment) -> bool {
        self.end(release_after).is_some_and(|end| now >= end)
    }
}

impl Escalations {
    /// Counts one occurrence. A code that also has a duration rule is counted only when that fires.
    pub fn occurred(&mut self, code: FaultCode, policy: &Policy, now: Timestamp) {
        if !policy.duration.contains_key(&code) {
            self.count(code, policy, now);
        }
    }

    fn count(&mut self, code: FaultCode, policy: &Policy, now: Timestamp) {
        let Some(rule) = policy.frequency.get(&code) else { return };
        if let Some(raised) = self.frequent.get_mut(&code) {
            raised.quiet_since = None;
            return;
        }
        let times = self.counts.entry(code).or_default();
        times.push(now.at);
        times.drain(..times.len().saturating_sub(MAX_TIMES));
        let in_window = times.iter().filter(|at| now.at.since(**at) <= rule.window).count();
        if in_window >= rule.times {
            self.counts.remove(&code);
            self.frequent.insert(code, Raised { rule: Some(*rule), ..Raised::new(now) });
        }
    }

    /// The driver has just confirmed a fault that began at `began`. If the duration rule fires,
    /// `counts` says whether that counts towards the frequency rule.
    pub fn lasted(
        &mut self,
        code: FaultCode,
        began: Moment,
        counts: bool,
        policy: &Policy,
        now: Timestamp,
    ) {
        let overdue =
            policy.duration.get(&code).is_some_and(|rule| now.at.since(began) > rule.timeout);
        if overdue && !self.lasting.contains_key(&code) {
            self.lasting.insert(code, Raised::new(now));
            if counts {
                self.count(code, policy, now);
            }
        }
    }

    /// Returns the frequency escalations that have ended.
    pub fn advance(&mut self, faults: &Faults, policy: &Policy, now: Moment) -> Vec<Lifted> {
        self.counts.retain(|code, times| {
            policy.frequency.contains_key(code)
                || times.last().is_some_and(|last| now.since(*last) <= MAX_WINDOW)
        });
        self.lasting.retain(|code, raised| {
            if faults.is_active(*code) {
                raised.quiet_since = None;
            } else {
                raised.quiet_since.get_or_insert(now);
            }
            policy.duration.get(code).is_some_and(|rule| !raised.has_ended(Some(rule.recover), now))
        });
        let mut lifted = Vec::new();
        self.frequent.retain(|code, raised| {
            let ongoing = if policy.duration.contains_key(code) {
                self.lasting.contains_key(code)
            } else {
                faults.is_active(*code)
            };
            if !ongoing {
                raised.quiet_since.get_or_insert(now);
            }
            let by = match raised.frequency_rule(*code, policy) {
                None => LiftedBy::Policy,
                Some(rule) if raised.has_ended(rule.release, now) => LiftedBy::Time,
                Some(rule) => {
                    raised.rule = Some(rule);
                    return true;
                }
            };
            lifted.push((*code, by));
            false
        });
        lifted
    }

    /// Clears the counts and what frequency rules have raised, and returns the codes of the latter.
    /// Duration rules are not affected.
    pub fn release(&mut self) -> Vec<FaultCode> {
        self.counts.clear();
        std::mem::take(&mut self.frequent).into_keys().collect()
    }

    pub fn reasons(&self, policy: &Policy) -> Vec<Reason> {
        let reason = |code, level, rule, what: String, since, end_condition| Reason {
            cause: Cause::Escalation { code, level, rule, why: policy.about(code, &what) },
            impact: policy.impact(code, level),
            since,
            end_condition,
        };
        let mut reasons = Vec::new();
        for (&code, raised) in &self.frequent {
            let Some(rule) = raised.frequency_rule(code, policy) else { continue };
            let end = match rule.release {
                None => EndCondition::OPERATOR,
                Some(_) => raised.end(rule.release).map_or(AFTER_CLEARING, EndCondition::Released),
            };
            let what = format!("{} times within {}", rule.times, format_duration(rule.window));
            reasons.push(reason(code, rule.level, Rule::Frequency, what, raised.since, end));
        }
        for (&code, raised) in &self.lasting {
            let Some(rule) = policy.duration.get(&code) else { continue };
            let end = raised.end(Some(rule.recover)).map_or(AFTER_CLEARING, EndCondition::Settles);
            let what = format!("for over {}", format_duration(rule.timeout));
            reasons.push(reason(code, rule.level, Rule::Duration, what, raised.since, end));
        }
        reasons
    }

    /// The occurrences that would still be in their rule's window if another came now.
    pub fn counts(&self, policy: &Policy, now: Moment) -> Vec<FaultCount> {
        let count_of = |(&code, times): (&FaultCode, &Vec<Moment>)| {
            let terms = *policy.frequency.get(&code)?;
            let count = times.iter().filter(|at| now.since(**at) <= terms.window).count();
            let lasting = policy.duration.get(&code).map(|rule| rule.timeout);
            (count > 0).then_some(FaultCount { code, rule: Rule::Frequency, count, terms, lasting })
        };
        self.counts.iter().filter_map(count_of).collect()
    }

    pub fn save(&self) -> stored::Escalations {
        let save = |(code, raised): (&FaultCode, &Raised)| {
            let Raised { since, quiet_since, rule } = *raised;
            let rule = rule.map(kept_rule::save);
            (*code, stored::Raised { since: since.into(), quiet_since, rule })
        };
        stored::Escalations {
            counts: self.counts.clone(),
            frequent: self.frequent.iter().map(save).collect(),
            lasting: self.lasting.iter().map(save).collect(),
        }
    }

    pub fn restore(stored: &stored::Escalations) -> Self {
        let restore = |(code, raised): (&FaultCode, &stored::Raised)| {
            let stored::Raised { since, quiet_since, rule } = *raised;
            let rule = rule.map(kept_rule::restore);
            (*code, Raised { since: since.into(), quiet_since, rule })
        };
        Self {
            counts: stored.counts.clone(),
            frequent: stored.frequent.iter().map(restore).collect(),
            lasting: stored.lasting.iter().map(restore).collect(),
        }
    }
}
