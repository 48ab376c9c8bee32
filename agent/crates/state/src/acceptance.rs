//! What is stored about a chip's acceptance tests. The remediation crate says what each field means.

use std::sync::Arc;

use npu_agent_model::Moment;
use serde::{Deserialize, Serialize};

use crate::values::Timestamp;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TestRecord {
    pub needed: Option<Need>,
    pub requested: Option<Timestamp>,
    pub failed: Option<Timestamp>,
    pub inconclusive: u32,
    pub tests_with_faults: u32,
    pub not_before: Option<Moment>,
    pub under_way: bool,
    pub last: Option<TestResult>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Need {
    pub since: Timestamp,
    pub after: Occasion,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Occasion {
    Fault,
    Separation,
    Reset,
    Arrival,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TestResult {
    pub outcome: Outcome,
    pub summary: String,
    pub output: Arc<str>,
    pub ended: Timestamp,
    pub duration_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Passed,
    Failed,
    Inconclusive,
}

impl TestRecord {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Adds what follows a chip to another slot. A request or a test under way does not.
    pub(crate) fn inherit(&mut self, other: Self) {
        self.needed = self.needed.or(other.needed);
        self.failed = self.failed.or(other.failed);
        self.tests_with_faults = self.tests_with_faults.max(other.tests_with_faults);
        self.last = self.last.take().or(other.last);
    }
}
