//! What the core publishes about `container-recovery`.

use std::collections::BTreeMap;

use npu_hal::DeviceId;
use strum::{IntoStaticStr, VariantArray};

use crate::containers::{ContainerKey, ContainerOrders};
use crate::time::Timestamp;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainersView {
    /// The runtimes are asked only while this is true.
    pub wants_listing: bool,
    pub orders: Option<ContainerOrders>,
    /// The containers that the agent is about to stop, or has stopped and is yet to start.
    pub tracked: Vec<TrackedContainer>,
    /// Why the agent neither stops nor starts any container on this host.
    pub refusal: Option<String>,
    /// Why no containers are stopped for a chip that needs a reset.
    pub blocked: BTreeMap<DeviceId, String>,
    /// The latest containers that are no longer tracked, oldest first.
    pub finished: Vec<FinishedContainer>,
    /// Since the agent started.
    pub counts: BTreeMap<ContainerOutcome, u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TrackedContainer {
    pub key: ContainerKey,
    pub name: String,
    pub chips: Vec<DeviceId>,
    pub since: Timestamp,
    pub stopped: bool,
    /// What it waits for, or why the last attempt failed.
    pub detail: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FinishedContainer {
    pub key: ContainerKey,
    pub name: String,
    pub outcome: ContainerOutcome,
    pub why: Option<String>,
    pub at: Timestamp,
}

/// Programs depend on these names, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum ContainerOutcome {
    /// The agent stopped it, and started it again.
    Restarted,
    /// The agent did not stop it after all.
    NotStopped,
    /// Someone else removed, replaced, started or stopped it.
    TakenOver,
    /// The agent stopped it or may have, and will not start it.
    LeftStopped,
}

impl ContainerOutcome {
    pub const ALL: &[Self] = Self::VARIANTS;
}

/// A step of `container-recovery`, for the log.
#[derive(Clone, Debug, PartialEq)]
pub enum ContainerEvent {
    Blocked { chip: DeviceId, why: String },
    Planned { chip: DeviceId, names: Vec<String> },
    CalledOff { chip: DeviceId, why: String },
    Stopped { key: ContainerKey, name: String },
    AttemptFailed { key: ContainerKey, name: String, why: String },
    Finished(FinishedContainer),
}
