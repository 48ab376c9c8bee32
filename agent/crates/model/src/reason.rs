//! Why a chip is not fully healthy. Every output explains a chip's state from its reasons.

use std::cmp::Reverse;
use std::fmt;
use std::net::IpAddr;

use npu_hal::{DeviceId, FaultCode, Severity};
use strum::EnumDiscriminants;

use crate::alarm::Source;
use crate::codes::{JOB_HUNG, NETWORK_CODES};
use crate::degradation::Degradation;
use crate::level::{Impact, Level};
use crate::pod::ContainerRef;
use crate::policy::Check;
use crate::reason_kind::Kind;
use crate::time::{Moment, Timestamp};

#[derive(Clone, Debug, PartialEq)]
pub struct Reason {
    pub cause: Cause,
    pub impact: Impact,
    pub since: Timestamp,
    pub end_condition: EndCondition,
}

/// Causes of equal impact that have no level are shown in the order in which they stand here.
#[derive(Clone, Debug, PartialEq, EnumDiscriminants)]
#[strum_discriminants(name(Position), derive(PartialOrd, Ord), vis(pub(self)))]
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
    Hang(Level),
    /// Something is wrong with the node as a whole.
    NodeAlarm {
        source: Source,
        code: String,
        level: Level,
        meaning: String,
    },
    /// The chip's group is being reset. The text says which step is under way.
    Resetting(String),
    /// The chip's group takes no new work, so that it empties and `target` can be reset.
    Emptying {
        target: DeviceId,
        /// The group's pods are to be evicted too.
        evicts: bool,
    },
    /// The whole node is paused for maintenance.
    Paused,
    /// The driver says that the chip is gone.
    Lost,
    /// The chip is known from before or by its device node, and the driver does not list it.
    Missing,
    NoAnswer {
        last_error: Option<String>,
    },
    /// The chip was reset, and has not reported a finished boot.
    Unbooted,
    /// The driver raises an alarm, and names no code for it.
    Alarm(Severity),
    /// The chip has not answered yet since the agent started.
    Unchecked,
    /// The chip's hardware id cannot be read, so it may be the separated chip that has left this slot.
    Unidentified(DeviceId),
    /// Processes that do not belong to the chip's pod, and the container that left them, if any.
    Processes {
        pids: Vec<u32>,
        left_by: Option<ContainerRef>,
    },
    /// By `npu-agent cordon`.
    Cordon {
        note: Option<String>,
    },
    /// The port's address differs from the configured one.
    Address {
        actual: IpAddr,
        configured: IpAddr,
    },
    /// The chip is wearing out or runs slowly. The evidence has figures that keep changing, so
    /// `Display` leaves it out. See [`Cause::detailed`].
    Degraded {
        sign: Degradation,
        evidence: String,
    },
    /// This pod or claim was given the chip before the node's mode was changed.
    OtherMode(String),
    /// Why the chip is not in a mode that the settings ask for.
    Unprepared(String),
    /// Why the chip's vNPUs cannot be listed.
    MaybeSplit(String),
    /// The chip's acceptance test is under way. The text says what it is doing.
    Testing(String),
    TestFailed,
    /// The chip waits for its acceptance test. The text says why, and for what.
    Untested(String),
    /// The chip or its network has recovered, and waits for an operator since auto-stowing is off.
    Awaiting {
        network: bool,
    },
    /// By the node's annotation.
    AnnotationCordon,
    /// Why a chip that needs a reset is not getting one.
    Unrepaired {
        why: String,
        needs_help: bool,
    },
}

/// The rule behind a [`Cause::Escalation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    Frequency,
    Duration,
    Repeat,
    /// Taken over from the vendor's plugin, or written by an operator.
    Adopted,
}

/// How the outputs treat a cause. See [`Cause::properties`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Properties {
    /// Its name in `status`, logs and metrics. Programs depend on it, so it never changes.
    pub kind: &'static str,
    /// Its text is published as a metric label. Text with PIDs or errors in it must not be, since
    /// each new text makes a new series.
    pub published: bool,
    /// `npu-agent release` ends it.
    pub releasable: bool,
    /// While the chip is offered, other chips are preferred to it.
    pub placed_last: bool,
}

impl Properties {
    fn of_kind(kind: Kind) -> Self {
        Self { kind: kind.into(), published: false, releasable: false, placed_last: false }
    }

    fn published(self) -> Self {
        Self { published: true, ..self }
    }

    fn releasable(self) -> Self {
        Self { releasable: true, ..self }
    }

    fn placed_last(self) -> Self {
        Self { placed_last: true, ..self }
    }
}

impl Cause {
    /// One row for each cause. There is no default, so a new cause does not compile without one.
    pub fn properties(&self) -> Properties {
        let kind = Properties::of_kind;
        match self {
            Self::Fault { .. } if self.is_network() => kind(Kind::Network).published(),
            Self::Fault { .. } => kind(Kind::Fault).published(),
            Self::Escalation { level, rule, .. } => {
                let separates = *level == Level::ManuallySeparate;
                let row =
                    kind(if separates { Kind::Separation } else { Kind::Escalation }).published();
                // A duration rule holds for as long as its fault does.
                if *rule == Rule::Duration { row } else { row.releasable() }
            }
            Self::Hang(_) => kind(Kind::Hang),
            Self::NodeAlarm { source, .. } => kind(Kind::of_alarm(*source)),
            Self::Resetting(_) | Self::Emptying { .. } => kind(Kind::Resetting),
            Self::Paused => kind(Kind::Paused),
            Self::Lost => kind(Kind::Lost),
            Self::Missing => kind(Kind::Missing),
            Self::NoAnswer { .. } => kind(Kind::NoAnswer),
            Self::Unbooted => kind(Kind::Unbooted),
            Self::Alarm(_) => kind(Kind::Alarm),
            Self::Unchecked => kind(Kind::Unchecked),
            Self::Unidentified(_) => kind(Kind::Unidentified).releasable(),
            Self::Processes { left_by: Some(_), .. } => kind(Kind::LeftoverProcess).placed_last(),
            Self::Processes { left_by: None, .. } => kind(Kind::StrayProcess).placed_last(),
            Self::Cordon { .. } | Self::AnnotationCordon => kind(Kind::Cordon),
            Self::Address { .. } => kind(Kind::Address).placed_last(),
            Self::Degraded { sign, .. } => {
                let row = kind(Kind::of_degradation(*sign)).published().placed_last();
                // Retired pages stay retired, so the next reading would bring the reason back.
                if sign.check() == Check::MemoryWear { row } else { row.releasable() }
            }
            Self::OtherMode(_) => kind(Kind::OtherMode),
            Self::Unprepared(_) => kind(Kind::Unprepared),
            Self::MaybeSplit(_) => kind(Kind::VnpusUnknown),
            Self::Testing(_) => kind(Kind::Testing).releasable(),
            Self::TestFailed => kind(Kind::TestFailed).releasable(),
            Self::Untested(_) => kind(Kind::Untested).releasable(),
            Self::Awaiting { .. } => kind(Kind::Recovered).releasable(),
            Self::Unrepaired { .. } => kind(Kind::Unrepaired),
        }
    }

    pub fn kind(&self) -> &'static str {
        self.properties().kind
    }

    /// The text with its latest figures, for a person. It can change while the reason lasts, so
    /// whatever is written again on each change must use `Display` instead.
    pub fn detailed(&self) -> String {
        match self {
            Self::Degraded { evidence, .. } => evidence.clone(),
            _ => self.to_string(),
        }
    }

    /// The code and level of a cause that is a fault of the chip.
    pub fn graded(&self) -> Option<(FaultCode, Level)> {
        match self {
            Self::Fault { code, level, .. } | Self::Escalation { code, level, .. } => {
                Some((*code, *level))
            }
            Self::Hang(level) => Some((JOB_HUNG, *level)),
            _ => None,
        }
    }

    /// The code as it is shown, and the level, of a chip's fault or of a node's alarm.
    pub fn coded(&self) -> Option<(String, Level)> {
        match self {
            Self::NodeAlarm { code, level, .. } => Some((code.clone(), *level)),
            _ => self.graded().map(|(code, level)| (code.to_string(), level)),
        }
    }

    fn level(&self) -> Option<Level> {
        match self {
            Self::NodeAlarm { level, .. } => Some(*level),
            _ => self.graded().map(|(_, level)| level),
        }
    }

    /// Whether it makes the chip's network count as unhealthy.
    pub fn breaks_network(&self) -> bool {
        let serious = self.graded().is_some_and(|(_, level)| level > Level::NotHandle);
        (serious && self.is_network()) || *self == Self::Awaiting { network: true }
    }

    pub fn is_about_test(&self) -> bool {
        matches!(self, Self::Testing(_) | Self::TestFailed | Self::Untested(_))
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
            | Self::Untested(text)
            | Self::Resetting(text)
            | Self::Unrepaired { why: text, .. }
            | Self::Cordon { note: Some(text) } => f.write_str(text),
            Self::Cordon { note: None } => f.write_str("cordoned by an operator"),
            Self::AnnotationCordon => {
                f.write_str("named in the node's annotation npu-agent.io/cordon")
            }
            Self::Alarm(severity) => {
                let severity = format!("{severity:?}").to_lowercase();
                write!(f, "the driver raises a {severity} alarm and gives no code")
            }
            Self::Awaiting { network: false } => {
                f.write_str("the chip has recovered, and automatic return (auto-stowing) is off")
            }
            Self::Awaiting { network: true } => {
                f.write_str("the link has recovered, and automatic return (auto-stowing) is off")
            }
            Self::Emptying { target, evicts: false } => {
                write!(f, "to repair {target}: waiting for its group's pods to end")
            }
            Self::Emptying { target, evicts: true } => {
                write!(f, "to repair {target}: evicting its group's pods")
            }
            Self::Degraded { sign, .. } => f.write_str(sign.summary()),
            Self::Paused => f.write_str("the node is paused for maintenance"),
            Self::Testing(doing) => write!(f, "its acceptance test {doing}"),
            Self::TestFailed => f.write_str("the chip failed its acceptance test"),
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
            Self::Unidentified(slot) => {
                write!(
                    f,
                    "its hardware id cannot be read, and it may be the separated chip that was {slot}"
                )
            }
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

/// Sorts by impact and then by level. Reasons with the same level keep their order.
pub fn sort_worst_first(reasons: &mut [Reason]) {
    reasons.sort_by_key(|reason| {
        let level = reason.cause.level();
        let position = level.is_none().then(|| Position::from(&reason.cause));
        (Reverse(reason.impact), Reverse(level), position)
    });
}

/// What ends a reason.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EndCondition {
    /// The driver must stop reporting it.
    Clears,
    /// The chip must answer, and be healthy.
    Answers,
    /// The cause has gone. The reason ends at this time unless the cause comes back.
    Settles(Moment),
    /// It is released at this time, or sooner by an operator.
    Released(Moment),
    /// The chip's group must empty and be reset. The agent gives up waiting at this time.
    GivesUp(Moment),
    /// Any other condition, in the words that `status` shows.
    Described(&'static str),
}

impl EndCondition {
    pub const OPERATOR: Self = Self::Described("ends only with `npu-agent release`");

    pub fn deadline(self) -> Option<Moment> {
        match self {
            Self::Settles(at) | Self::Released(at) => Some(at),
            _ => None,
        }
    }
}
