//! How near a chip is to separation, as a status shows it.

use npu_agent_model::Rule;
use serde::{Deserialize, Serialize};

use super::chip::Chip;

const SHOWN_CODES: usize = 5;

/// How near one fault code is to triggering a [rule](policy.md#rules) on a chip.
#[derive(Serialize, Deserialize)]
pub struct FaultCount {
    /// The fault code.
    pub code: String,
    /// `frequency`, or `repeat` for the repeat-offender rule.
    pub rule: String,
    /// How many times the fault has counted within the window.
    pub count: usize,
    /// The count at which the rule triggers.
    pub threshold: usize,
    /// The length of the window.
    pub window_seconds: u64,
    /// The [level](faults.md#levels) that the rule would give the chip.
    pub level: String,
    /// How long the chip would keep that level. Null means until an operator releases it.
    pub release_seconds: Option<u64>,
    /// The same facts, in words.
    pub text: String,
}

impl FaultCount {
    pub(super) fn new(count: &npu_agent_model::FaultCount) -> Self {
        let terms = &count.terms;
        Self {
            code: count.code.to_string(),
            rule: if count.rule == Rule::Repeat { "repeat" } else { "frequency" }.to_owned(),
            count: count.count,
            threshold: terms.times,
            window_seconds: terms.window.as_secs(),
            level: terms.level.name().to_owned(),
            release_seconds: terms.release.map(|release| release.as_secs()),
            text: count.to_string(),
        }
    }
}

impl Chip {
    /// For the few codes that are nearest to a rule, the rule that would fire first.
    pub fn nearest_counts(&self) -> Vec<&FaultCount> {
        let mut nearest: Vec<&FaultCount> = Vec::new();
        for count in &self.fault_counts {
            if nearest.len() < SHOWN_CODES && nearest.iter().all(|shown| shown.code != count.code) {
                nearest.push(count);
            }
        }
        nearest
    }
}
