//! The values that health, allocation and remediation pass to each other through the core.

use npu_hal::Severity;

use crate::reason::Reason;
use crate::time::Timestamp;

/// What the driver reports of a chip now, before any grading.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ReportedHealth {
    /// The chip has not answered yet, or is lost, missing or silent.
    #[default]
    Unknown,
    Well,
    Alarm(Severity),
}

/// What health concludes about one chip.
#[derive(Clone, Debug, Default)]
pub struct ChipCondition {
    pub reported: ReportedHealth,
    /// The driver does not list it.
    pub missing: bool,
    /// It is lost, missing or silent.
    pub unreachable: bool,
    pub booting: bool,
    /// Since when it has had only faults that a reset clears.
    pub needs_reset_since: Option<Timestamp>,
    /// Its own reasons, without the node's alarms.
    pub reasons: Vec<Reason>,
}

/// Whether anything may be using a chip, and the evidence. The greatest of several is the one
/// that counts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Idle,
    Unknown(String),
    Busy(String),
}

/// How much of the core's state is on disk. Each change of that state has the next revision.
#[derive(Clone, Debug, Default)]
pub struct StorageStatus {
    /// The revision that was last handed out to be written.
    pub latest: u64,
    /// The revision that is known to be on disk.
    pub stored: u64,
    /// Why the last write failed.
    pub error: Option<String>,
}

impl StorageStatus {
    pub fn is_stored(&self, revision: u64) -> bool {
        self.stored >= revision
    }

    /// The revision that a change made now will have.
    pub fn next_revision(&self) -> u64 {
        self.latest + 1
    }
}
