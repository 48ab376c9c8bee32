//! Changes in what the core has decided. The log and Kubernetes Events are written from these.

use std::sync::Arc;

use npu_hal::{BackendKind, DeviceId, Error, FaultCode};

use crate::acceptance::TestResult;
use crate::card::CardChange;
use crate::command::CommandOutcome;
use crate::container_view::ContainerEvent;
use crate::eviction::{Eviction, Hold};
use crate::inventory::ReopenReason;
use crate::lease::Lease;
use crate::pod::PodName;
use crate::reason::Reason;
use crate::reset::ResetOutcome;
use crate::snapshot::{ChipView, PartitionView, Verdict};

#[derive(Clone, Debug, PartialEq)]
pub enum Transition {
    DriverOpened {
        driver: BackendKind,
        version: Option<String>,
        chips: usize,
    },
    DriverUnavailable {
        driver: BackendKind,
        why: String,
    },
    ReopenNeeded {
        driver: BackendKind,
        reason: ReopenReason,
    },
    FaultEventsOff {
        driver: BackendKind,
        why: Error,
    },
    /// The host has no device for any driver.
    NodeIdle,
    /// It is no longer known which pod holds which chip, for this reason.
    AttributionLost(String),
    AttributionRestored,
    /// The first chip with this name has appeared, and its board is not known.
    UnknownBoard(String),
    LeaseTaken(Arc<Lease>),
    LeaseEnded(Arc<Lease>),
    VnpuListed {
        chip: DeviceId,
        vnpu: PartitionView,
    },
    VnpuGone {
        chip: DeviceId,
        vnpu: PartitionView,
    },
    /// A vNPU cannot be created or destroyed.
    VnpuProblem(String),
    /// A change of level or impact ends one reason and begins another.
    ReasonBegan {
        chip: DeviceId,
        reason: Reason,
        pods: Vec<PodName>,
    },
    ReasonEnded {
        chip: DeviceId,
        reason: Reason,
    },
    /// `before` is `None` for a chip that has just appeared.
    VerdictChanged {
        chip: Arc<ChipView>,
        before: Option<Verdict>,
    },
    ResetEnded {
        chip: DeviceId,
        outcome: ResetOutcome,
    },
    /// The group that was held for a reset of this chip is no longer, and the chip is not repaired.
    HoldEnded {
        chip: DeviceId,
        why: String,
    },
    TestEnded {
        chip: DeviceId,
        result: Arc<TestResult>,
    },
    /// The chip was waiting for an acceptance test, and the settings no longer name one.
    TestDropped(DeviceId),
    OperatorActed(CommandOutcome),
    Evicted(Eviction),
    /// Under `dry-run`.
    WouldEvict(Eviction),
    /// It comes once for each [`Hold::name`], for as long as the pod is to leave.
    EvictionHeld(Eviction, Hold),
    /// The pod may stay after all.
    EvictionCalledOff(Eviction),
    CardChanged(CardChange),
    Container(ContainerEvent),
    /// The node has been paused, or with `false` has resumed.
    Paused(bool),
    DriverClosed(BackendKind),
    /// A separation, or another escalation by a frequency rule, has ended.
    SeparationLifted {
        chip: DeviceId,
        code: FaultCode,
        by: LiftedBy,
    },
    /// A separated chip is no longer in its slot.
    SeparatedChipAbsent {
        slot: DeviceId,
        die_id: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum LiftedBy {
    /// With `release`, or in the node's ConfigMap.
    Operator,
    /// Its release time has come.
    Time,
    /// Its rule has been switched off.
    Policy,
}
