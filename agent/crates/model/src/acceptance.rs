//! What the core and the runner tell each other about acceptance tests, and what the outputs show.

use std::sync::Arc;
use std::time::Duration;

use npu_hal::{DeviceId, LogicalId, PhysicalId};
use serde::{Deserialize, Serialize};

use crate::time::Timestamp;

/// The test that the runner is to carry out. It stays in the snapshot until its end is reported.
#[derive(Clone, Debug, PartialEq)]
pub struct TestOrder {
    /// Tells one run from the next.
    pub number: u64,
    pub chip: DeviceId,
    pub physical: PhysicalId,
    pub logical: LogicalId,
    /// The test's processes must be killed.
    pub stop: bool,
}

/// What the runner says about the current [`TestOrder`].
#[derive(Clone, Debug, PartialEq)]
pub enum TestReport {
    /// The process with this PID uses the chip, and the test did not start it.
    OtherProcess(u32),
    /// All of the test's processes have gone. `output` is the end of what they printed.
    Ended { end: ProgramEnd, output: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ProgramEnd {
    Exited(i32),
    /// Why there is no exit status: the program did not start, or was killed.
    NoStatus(String),
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum TestOutcome {
    Passed,
    Failed,
    /// The test says nothing about the chip.
    Inconclusive,
}

impl TestOutcome {
    pub const ALL: [Self; 3] = [Self::Passed, Self::Failed, Self::Inconclusive];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct TestResult {
    pub outcome: TestOutcome,
    /// How the test ended, such as "the program exited with 1".
    pub summary: String,
    pub output: Arc<str>,
    pub ended: Timestamp,
    pub duration: Duration,
}

/// One chip's acceptance tests.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TestHistory {
    pub last: Option<Arc<TestResult>>,
    /// The tests since the agent started, in the order of [`TestOutcome::ALL`].
    pub counts: [u64; 3],
}
