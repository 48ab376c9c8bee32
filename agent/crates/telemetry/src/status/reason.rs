//! A reason, as a status shows it.

use std::time::Duration;

use npu_agent_engine::clock::rfc3339;
use npu_agent_model::{
    self as model, EndCondition, Impact, Moment, Situation, advise, format_duration,
};
use serde::{Deserialize, Serialize};

/// One cause of a chip's state, or one alarm of the host.
#[derive(Serialize, Deserialize)]
pub struct Reason {
    /// The [reason's name](reasons.md), such as `fault` or `cordon`.
    pub kind: String,
    /// `report` (only shown), `withhold` (new pods cannot get the chip) or `evict` (the chip is
    /// faulty). `evict` evicts no pod unless `evict-pods` is on.
    pub impact: Impact,
    /// The [fault code](fault-codes.md), such as `80E01801`, if the reason has one.
    pub code: Option<String>,
    /// The code's [level](faults.md#levels), such as `RestartNPU`.
    pub level: Option<String>,
    /// What is wrong, in words.
    pub meaning: String,
    /// When the reason began, in RFC 3339 form.
    pub since: String,
    /// The time since the reason began.
    pub age_seconds: u64,
    /// What ends the reason, in words.
    pub way_out: String,
    /// The time until the reason ends by itself, if that is known.
    pub ends_in_seconds: Option<u64>,
    /// The first step of `advice` that needs a person, as one of
    /// [a fixed set of names](fault-codes.md#what-to-do).
    #[serde(default)]
    pub remedy: String,
    /// What to do, in words.
    #[serde(default)]
    pub advice: String,
}

impl Reason {
    pub(super) fn new(reason: &model::Reason, situation: Situation, now: Moment) -> Self {
        let advice = advise(reason, situation);
        let (code, level) = reason.cause.coded().unzip();
        let deadline = reason.end_condition.deadline();
        Self {
            kind: reason.cause.kind().to_owned(),
            impact: reason.impact,
            code,
            level: level.map(|level| level.to_string()),
            meaning: reason.cause.detailed(),
            since: rfc3339(reason.since),
            age_seconds: now.since(reason.since.at).as_secs(),
            way_out: describe_end(reason.end_condition, now),
            ends_in_seconds: deadline.map(|deadline| deadline.since(now).as_secs()),
            remedy: advice.remedy.name().to_owned(),
            advice: advice.text,
        }
    }

    /// Indented lines for a terminal.
    pub(super) fn lines(&self) -> Vec<String> {
        let what = match (&self.code, &self.level) {
            (Some(code), Some(level)) => format!("{} {code} ({level})", self.kind),
            _ => self.kind.clone(),
        };
        let age = format_duration(Duration::from_secs(self.age_seconds));
        let mut lines = vec![
            format!("  {what}: {}", self.meaning),
            format!("    began {age} ago; {}", self.way_out),
        ];
        // An older agent gives no advice.
        if !self.advice.is_empty() {
            lines.push(format!("    to do: {}", self.advice));
        }
        lines
    }
}

fn describe_end(end_condition: EndCondition, now: Moment) -> String {
    // Rounded up to a whole second.
    let time_until = |end: Moment| format_duration(end.since(now) + Duration::from_millis(999));
    match end_condition {
        EndCondition::Clears => "ends when the driver clears it".to_owned(),
        EndCondition::Answers => "ends when the chip answers and is well".to_owned(),
        EndCondition::Described(text) => text.to_owned(),
        EndCondition::Released(end) => {
            format!("ends in {}, or with `npu-agent release`", time_until(end))
        }
        EndCondition::GivesUp(end) => {
            format!("ends after the reset, or in {} if the group is still busy", time_until(end))
        }
        EndCondition::Settles(end) => format!("over; ends in {} if it stays so", time_until(end)),
    }
}
