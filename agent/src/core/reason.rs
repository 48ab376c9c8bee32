//! Why a chip is less than well. Every output explains itself from these.

use std::fmt;

use npu_hal::{FaultCode, Severity};
use serde::{Deserialize, Serialize};

use super::{Level, Moment, Stamp};

/// What a reason does to its chip, mildest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Impact {
    Report,
    /// No new work may land here.
    Withhold,
    /// Running work must leave, too. Only the driver's own word may lead to this.
    Evict,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reason {
    pub cause: Cause,
    pub impact: Impact,
    pub since: Stamp,
    pub way_out: WayOut,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    Fault {
        code: FaultCode,
        level: Level,
        meaning: String,
    },
    /// The driver raises an alarm, and names no code for it.
    Alarm(Severity),
    Lost,
    /// Known from before, and not in the driver's list now.
    Missing,
    NoAnswer {
        last_error: Option<String>,
    },
    Unchecked,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WayOut {
    /// The driver must stop reporting it.
    Clears,
    /// The chip must answer, and be well.
    Answers,
    /// The cause has gone, and the reason ends then unless it comes back.
    Settles(Moment),
}

impl Cause {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Fault { .. } => "fault",
            Self::Alarm(_) => "alarm",
            Self::Lost => "lost",
            Self::Missing => "missing",
            Self::NoAnswer { .. } => "no-answer",
            Self::Unchecked => "unchecked",
        }
    }

    pub fn graded(&self) -> Option<(FaultCode, Level)> {
        match self {
            Self::Fault { code, level, .. } => Some((*code, *level)),
            _ => None,
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fault { meaning, .. } => f.write_str(meaning),
            Self::Alarm(severity) => {
                let severity = format!("{severity:?}").to_lowercase();
                write!(f, "the driver raises a {severity} alarm and gives no code")
            }
            Self::Lost => f.write_str("the driver says the chip is gone or not ready"),
            Self::Missing => f.write_str("the driver no longer lists the chip"),
            Self::NoAnswer { last_error: None } => f.write_str("no answer from the chip"),
            Self::NoAnswer { last_error: Some(error) } => {
                write!(f, "health cannot be read: {error}")
            }
            Self::Unchecked => f.write_str("not checked yet"),
        }
    }
}
