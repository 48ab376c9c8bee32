//! Frequency and duration rules, which raise a code above its own level.
//!
//! Levels and times are looked up in the policy of the day, so a changed rule rewrites what it has
//! raised, and a removed one releases it.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_hal::FaultCode;
use serde::{Deserialize, Serialize};

use super::faults::Faults;
use super::{Cause, Moment, Policy, Reason, Rule, Timestamp, EndCondition, format_duration};

/// The most that a rule can ask for.
const MAX_TIMES: usize = 100;
/// Rules wait for strictly longer than their times.
const JUST_OVER: Duration = Duration::from_millis(1);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Escalations {
    counts: BTreeMap<FaultCode, Vec<Moment>>,
    frequent: BTreeMap<FaultCode, Raised>,
    lasting: BTreeMap<FaultCode, Raised>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Raised {
    since: Timestamp,
    /// When the code was last seen to go away.
    quiet_since: Option<Moment>,
}

impl Raised {
    fn ends(&self, after: Option<Duration>) -> Option<Moment> {
        Some(self.quiet_since? + after? + JUST_OVER)
    }
}

impl Escalations {
    /// One occurrence. For a code that has a duration rule too, only its firings are counted.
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
        if times.iter().filter(|at| now.at.since(**at) <= rule.window).count() >= rule.times {
            self.counts.remove(&code);
            self.frequent.insert(code, Raised { since: now, quiet_since: None });
        }
    }

    /// The driver has just confirmed a fault that began at `began`.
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
            self.lasting.insert(code, Raised { since: now, quiet_since: None });
            if counts {
                self.count(code, policy, now);
            }
        }
    }

    pub fn advance(&mut self, faults: &Faults, policy: &Policy, now: Moment) {
        self.counts.retain(|code, _| policy.frequency.contains_key(code));
        self.lasting.retain(|code, raised| {
            raised.quiet_since =
                raised.quiet_since.or(Some(now)).filter(|_| !faults.is_active(*code));
            let rule = policy.duration.get(code);
            rule.is_some_and(|rule| raised.ends(Some(rule.recover)).is_none_or(|end| now < end))
        });
        self.frequent.retain(|code, raised| {
            let going_on = match policy.duration.contains_key(code) {
                true => self.lasting.contains_key(code),
                false => faults.is_active(*code),
            };
            raised.quiet_since = raised.quiet_since.or((!going_on).then_some(now));
            let rule = policy.frequency.get(code);
            rule.is_some_and(|rule| raised.ends(rule.release).is_none_or(|end| now < end))
        });
    }

    /// Forgets counts and lifts what they led to. A fault that is still going on keeps its own rule.
    pub fn release(&mut self) {
        self.counts.clear();
        self.frequent.clear();
    }

    pub fn age_counts(&mut self, by: Duration) {
        self.counts.values_mut().flatten().for_each(|at| *at = *at - by);
    }

    pub fn reasons(&self, policy: &Policy) -> impl Iterator<Item = Reason> {
        let reason = move |code, level, rule, what: String, raised: &Raised, end_condition| Reason {
            cause: Cause::Escalation { code, level, rule, why: policy.about(code, &what) },
            impact: policy.impact(code, level),
            since: raised.since,
            end_condition,
        };
        let frequent = self.frequent.iter().filter_map(move |(&code, raised)| {
            let rule = policy.frequency.get(&code)?;
            let end_condition = match rule.release {
                None => EndCondition::OPERATOR,
                Some(_) => raised.ends(rule.release).map_or(AFTER_CLEARING, EndCondition::Released),
            };
            let what = format!("{} times within {}", rule.times, format_duration(rule.window));
            Some(reason(code, rule.level, Rule::Frequency, what, raised, end_condition))
        });
        let lasting = self.lasting.iter().filter_map(move |(&code, raised)| {
            let rule = policy.duration.get(&code)?;
            let end_condition = raised.ends(Some(rule.recover)).map_or(AFTER_CLEARING, EndCondition::Settles);
            Some(reason(
                code,
                rule.level,
                Rule::Duration,
                format!("for over {}", format_duration(rule.timeout)),
                raised,
                end_condition,
            ))
        });
        frequent.chain(lasting)
    }
}

const AFTER_CLEARING: EndCondition = EndCondition::Described("its clock starts when the fault clears");
