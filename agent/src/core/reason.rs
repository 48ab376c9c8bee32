//! Why a chip is less than well. Every output explains itself from these.

use std::fmt;
use std::net::IpAddr;

use npu_hal::{FaultCode, Severity};
use serde::{Deserialize, Serialize};

use super::policy::{JOB_HUNG, NETWORK_CODES};
use super::{Holder, Level, Moment, Stamp};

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

impl Impact {
    pub fn name(self) -> &'static str {
        ["report", "withhold", "evict"][self as usize]
    }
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
    /// A rule has raised a code above its own level. `why` says what the rule saw.
    Escalation {
        code: FaultCode,
        level: Level,
        rule: Rule,
        why: String,
    },
    /// The driver raises an alarm, and names no code for it.
    Alarm(Severity),
    /// Something is wrong with the node as a whole.
    NodeAlarm {
        source: super::Source,
        code: String,
        level: Level,
        meaning: String,
    },
    Lost,
    /// Known from before or by its device node, and not in the driver's list.
    Missing,
    NoAnswer {
        last_error: Option<String>,
    },
    Unchecked,
    Unbooted,
    Cordon {
        note: Option<String>,
    },
    /// It has recovered, and auto-stowing is off.
    Awaiting {
        network: bool,
    },
    Hang(Level),
    /// Processes that do not belong to the chip's pod, and the pod that left them, if any.
    Processes {
        pids: Vec<u32>,
        left_by: Option<Holder>,
    },
    Address {
        actual: IpAddr,
        configured: IpAddr,
    },
    /// This pod or claim was given the chip before the node's mode was changed.
    OtherMode(String),
    /// Why the chip is not in a mode that the settings ask for.
    Unprepared(String),
    /// Why its partitions cannot be listed.
    MaybeSplit(String),
    /// The chip's group is being reset.
    Resetting(String),
    /// Why a chip that needs a reset is not getting one.
    Unrepaired {
        why: String,
        needs_help: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    Frequency,
    Duration,
    Repeat,
    /// Taken over from the vendor's plugin, or written by an operator.
    Adopted,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WayOut {
    /// The driver must stop reporting it.
    Clears,
    /// The chip must answer, and be well.
    Answers,
    /// The cause has gone, and the reason ends then unless it comes back.
    Settles(Moment),
    /// It is lifted then, or sooner by an operator.
    Released(Moment),
    Described(&'static str),
}

impl WayOut {
    pub const OPERATOR: Self = Self::Described("ends only with `npu-agent release`");

    pub fn deadline(self) -> Option<Moment> {
        match self {
            Self::Settles(at) | Self::Released(at) => Some(at),
            _ => None,
        }
    }
}

impl Cause {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Fault { .. } if self.is_network() => "network",
            Self::Fault { .. } => "fault",
            Self::Escalation { level: Level::ManuallySeparate, .. } => "separation",
            Self::Escalation { .. } => "escalation",
            Self::Alarm(_) => "alarm",
            Self::NodeAlarm { source, .. } => source.name(),
            Self::Lost => "lost",
            Self::Missing => "missing",
            Self::NoAnswer { .. } => "no-answer",
            Self::Unchecked => "unchecked",
            Self::Unbooted => "unbooted",
            Self::Cordon { .. } => "cordon",
            Self::Hang(_) => "hang",
            Self::Processes { left_by: Some(_), .. } => "leftover-process",
            Self::Processes { left_by: None, .. } => "stray-process",
            Self::Address { .. } => "address",
            Self::OtherMode(_) => "other-mode",
            Self::Unprepared(_) => "unprepared",
            Self::MaybeSplit(_) => "vnpus-unknown",
            Self::Resetting(_) => "resetting",
            Self::Awaiting { .. } => "recovered",
            Self::Unrepaired { .. } => "unrepaired",
        }
    }

    pub fn graded(&self) -> Option<(FaultCode, Level)> {
        match self {
            Self::Fault { code, level, .. } | Self::Escalation { code, level, .. } => {
                Some((*code, *level))
            }
            Self::Hang(level) => Some((JOB_HUNG, *level)),
            _ => None,
        }
    }

    pub fn breaks_network(&self) -> bool {
        let serious = self.graded().is_some_and(|(_, level)| level > Level::NotHandle);
        serious && self.is_network() || *self == Self::Awaiting { network: true }
    }

    pub fn is_network(&self) -> bool {
        self.graded().is_some_and(|(code, _)| NETWORK_CODES.contains(&code))
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fault { meaning: text, .. }
            | Self::NodeAlarm { meaning: text, .. }
            | Self::Escalation { why: text, .. }
            | Self::Unprepared(text)
            | Self::Resetting(text)
            | Self::Unrepaired { why: text, .. }
            | Self::Cordon { note: Some(text) } => f.write_str(text),
            Self::Cordon { note: None } => f.write_str("held by an operator"),
            Self::Alarm(severity) => {
                let severity = format!("{severity:?}").to_lowercase();
                write!(f, "the driver raises a {severity} alarm and gives no code")
            }
            Self::Awaiting { network: false } => {
                f.write_str("the chip has recovered, and auto-stowing is off")
            }
            Self::Awaiting { network: true } => {
                f.write_str("the link has recovered, and auto-stowing is off")
            }
            Self::Lost => f.write_str("the driver says the chip is gone or not ready"),
            Self::Missing => f.write_str("the driver does not list the chip"),
            Self::NoAnswer { last_error: None } => f.write_str("no answer from the chip"),
            Self::NoAnswer { last_error: Some(error) } => {
                write!(f, "health cannot be read: {error}")
            }
            Self::Unbooted => f.write_str("the chip has not finished booting since it was reset"),
            Self::OtherMode(owner) => write!(f, "{owner} was given the chip in another mode"),
            Self::MaybeSplit(why) => write!(f, "its vNPUs cannot be listed: {why}"),
            Self::Unchecked => f.write_str("not checked yet"),
            Self::Hang(_) => f.write_str("the job on the chip makes no progress"),
            Self::Processes { pids, left_by: Some(pod) } => {
                write!(f, "PIDs {pids:?} outlived pod {pod}")
            }
            Self::Processes { pids, left_by: None } => {
                write!(f, "PIDs {pids:?} use the chip without having been given it")
            }
            Self::Address { actual, configured } => {
                write!(f, "the port has {actual}, and /etc/hccn.conf says {configured}")
            }
        }
    }
}
