//! The eviction of pods from chips that work must leave: its progress, and what holds it back.

use std::collections::BTreeMap;
use std::fmt;

use npu_hal::DeviceId;

use crate::permit::PermitRefusal;
use crate::pod::PodName;
use crate::time::{Moment, Timestamp};

/// A pod's annotation. `false` spares the pod, and `true` lets one without a controller be evicted.
pub const EVICT_ANNOTATION: &str = "npu-agent.io/evict";

/// What the driver, a switch or the BMC says now about a cause that makes work leave.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Confirmation {
    /// It was last reported at this time, which is recent.
    At(Moment),
    Cleared,
    /// It has not been reported lately, or not since the agent started.
    Stale,
    /// It was never reported to this agent: see [`Hold::Adopted`].
    Adopted,
}

/// Which pod is to leave, and why.
#[derive(Clone, Debug, PartialEq)]
pub struct Eviction {
    pub pod: PodName,
    pub uid: String,
    /// The faulty chip.
    pub chip: DeviceId,
    /// The fault's code, or the kind of a reason that has none, such as `lost`.
    pub code: String,
    pub meaning: String,
    /// The pod does not have `chip`. It is to leave so that `chip` can be reset.
    pub for_reset: bool,
    /// The pod's own chips that it must leave. Its replacement must not get any of them.
    pub leaves: Vec<DeviceId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EvictionView {
    pub eviction: Eviction,
    pub state: EvictionState,
    /// When the pod was found on such a chip or, once it has been evicted, when that was.
    pub since: Timestamp,
}

/// The steps are in their order.
#[derive(Clone, Debug, PartialEq)]
pub enum EvictionState {
    /// The driver must still report a fault at this time.
    Delayed(Moment),
    /// The API server is being asked whether it would allow the eviction.
    Checking,
    /// The scheduler may still count on the chips.
    Withdrawing,
    AwaitingPermit,
    Evicting,
    Evicted,
    /// Under `dry-run`, in place of the last two.
    WouldEvict,
    Held(Hold),
}

/// Why a pod is not evicted now.
#[derive(Clone, Debug, PartialEq)]
pub enum Hold {
    Spared(Spared),
    /// Work must still leave the chip, but the driver no longer reports the fault.
    Cleared,
    /// The driver has not reported the fault lately.
    Unconfirmed,
    /// The chip's separation comes from the node's ConfigMap, and not from the driver.
    Adopted,
    Paused,
    /// Kubelet does not say which chips the pod has.
    Unattributed,
    /// [`EvictionState::Withdrawing`] has lasted too long.
    StillAllocatable,
    /// With the name of the PodDisruptionBudget, if the API server gave it.
    Budget(Option<String>),
    SeveralBudgets,
    Limit(PermitRefusal),
    /// Why the last request failed.
    Failed(String),
    /// The pod's chips are healthy, and this keeps another pod on their reset group.
    Group(String),
}

/// Why a pod is never evicted.
#[derive(Clone, Debug, PartialEq)]
pub enum Spared {
    OptedOut,
    /// The start of an annotation's value that is neither `true` nor `false`.
    UnclearAnnotation(String),
    Static,
    DaemonSet,
    Critical,
    Volcano,
    NoController,
    /// The name of a ResourceClaim that the pod's replacement would use too.
    NamedClaim(String),
}

/// One request to the Eviction API.
#[derive(Clone, Debug, PartialEq)]
pub struct EvictionAttempt {
    /// Each number is to be sent once.
    pub number: u64,
    /// The API server is only to say what it would answer.
    pub dry_run: bool,
    pub eviction: Eviction,
}

#[derive(Clone, Debug, PartialEq)]
pub enum EvictionAnswer {
    Accepted,
    /// No pod has that name, or the one that has it has another UID.
    Gone,
    Budget(Option<String>),
    SeveralBudgets,
    /// The API server has certainly not evicted the pod, for this other reason.
    Refused(String),
    /// There was no clear answer, so the pod may have been evicted.
    Unknown(String),
}

/// What is counted, for each chip and code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum EvictionOutcome {
    Evicted,
    DryRun,
    Held,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EvictionViews {
    /// The pods that are on a chip which they must leave, and have not begun to end.
    pub pending: Vec<EvictionView>,
    /// The latest pods that were evicted since the agent started, or would have been. Oldest first.
    pub recent: Vec<EvictionView>,
    /// The request to send now. It is taken back as soon as it is no longer justified.
    pub attempt: Option<EvictionAttempt>,
    /// By chip and code. Their number is bounded.
    pub counts: BTreeMap<(DeviceId, String, EvictionOutcome), u64>,
}

impl EvictionState {
    /// Its name in `status`. Programs depend on it, so it never changes.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Delayed(_) => "delayed",
            Self::Withdrawing => "withdrawing",
            Self::Checking => "checking",
            Self::AwaitingPermit => "awaiting-permit",
            Self::Evicting => "evicting",
            Self::Evicted => "evicted",
            Self::WouldEvict => "would-evict",
            Self::Held(_) => "held",
        }
    }

    pub fn hold(&self) -> Option<&Hold> {
        match self {
            Self::Held(hold) => Some(hold),
            _ => None,
        }
    }

    /// Whether the agent means to evict the pod, or under `dry-run` to get as far as it can. This
    /// stays true while a budget, a limit or a failed request is waited out.
    pub fn is_intended(&self) -> bool {
        match self {
            Self::WouldEvict => false,
            Self::Held(hold) => matches!(
                hold,
                Hold::StillAllocatable
                    | Hold::Budget(_)
                    | Hold::SeveralBudgets
                    | Hold::Limit(_)
                    | Hold::Failed(_)
            ),
            _ => true,
        }
    }
}

impl Hold {
    /// Its name in `status`, the log and metrics. Programs depend on it, so it never changes.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Spared(Spared::OptedOut) => "opted-out",
            Self::Spared(Spared::UnclearAnnotation(_)) => "unclear-annotation",
            Self::Spared(Spared::Static) => "static",
            Self::Spared(Spared::DaemonSet) => "daemon-set",
            Self::Spared(Spared::Critical) => "critical",
            Self::Spared(Spared::Volcano) => "volcano",
            Self::Spared(Spared::NoController) => "no-controller",
            Self::Spared(Spared::NamedClaim(_)) => "named-claim",
            Self::Cleared => "cleared",
            Self::Unconfirmed => "unconfirmed",
            Self::Adopted => "adopted",
            Self::Paused => "paused",
            Self::Unattributed => "unattributed",
            Self::StillAllocatable => "still-allocatable",
            Self::Budget(_) | Self::SeveralBudgets => "budget",
            Self::Limit(PermitRefusal::Limit(_)) => "limit",
            Self::Limit(PermitRefusal::TooManyNodes(_)) => "too-many-nodes",
            Self::Limit(PermitRefusal::Unknown(_)) => "limit-unknown",
            Self::Failed(_) => "failed",
            Self::Group(_) => "group",
        }
    }
}

/// Shows why the pod is to leave.
impl fmt::Display for Eviction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { chip, code, meaning, .. } = self;
        if self.for_reset {
            write!(f, "{chip} needs a reset that would hit the pod's chips ({code}: {meaning})")
        } else {
            write!(f, "{chip} is faulty ({code}: {meaning})")
        }
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Spared(spared) => spared.fmt(f),
            Self::Cleared => f.write_str("the driver no longer reports the fault"),
            Self::Unconfirmed => f.write_str("the driver has not confirmed the fault lately"),
            Self::Adopted => f.write_str("the separation comes from the node's ConfigMap"),
            Self::Paused => f.write_str("the node is paused for maintenance"),
            Self::Unattributed => f.write_str("kubelet does not say which chips the pod has"),
            Self::StillAllocatable => {
                f.write_str("the cluster still counts the chip, so a replacement could get it")
            }
            Self::Budget(Some(name)) => {
                write!(f, "the PodDisruptionBudget {name} does not allow it")
            }
            Self::Budget(None) => f.write_str("a PodDisruptionBudget does not allow it"),
            Self::SeveralBudgets => f.write_str(
                "several PodDisruptionBudgets select the pod, and Kubernetes evicts no such pod",
            ),
            Self::Limit(refusal) => refusal.fmt(f),
            Self::Failed(why) => write!(f, "the request failed: {why}"),
            Self::Group(why) => write!(f, "the reset group cannot be emptied: {why}"),
        }
    }
}

impl fmt::Display for Spared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OptedOut => write!(f, "its annotation {EVICT_ANNOTATION} is false"),
            Self::UnclearAnnotation(value) => {
                write!(f, "its annotation {EVICT_ANNOTATION} is {value:?}, and not true or false")
            }
            Self::Static => f.write_str("it is a static pod"),
            Self::DaemonSet => f.write_str("it belongs to a DaemonSet"),
            Self::Critical => f.write_str("it has a system-critical priority"),
            Self::Volcano => f.write_str("Volcano reschedules it"),
            Self::NoController => {
                write!(f, "no controller would replace it, and it lacks {EVICT_ANNOTATION}=true")
            }
            Self::NamedClaim(claim) => {
                write!(f, "its replacement would get the same chip through the claim {claim}")
            }
        }
    }
}
