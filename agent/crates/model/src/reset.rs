//! What the core and the probe tell each other about a hot reset.

use npu_hal::{DeviceId, ResetChannel};
use serde::{Deserialize, Serialize};
use thiserror::Error;

use crate::time::Moment;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResetCommand {
    pub target: DeviceId,
    /// Every chip that the reset hits, the target included.
    pub group: Vec<DeviceId>,
    pub channel: ResetChannel,
}

/// The probe's answer to a [`ResetCommand`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ResetReport {
    Issued,
    /// Nothing was done, for this reason.
    Refused(String),
    /// The driver returned an error. The chips may be resetting all the same.
    Failed(String),
}

/// A reset that has been issued and has not ended. What its chips show meanwhile is caused by it.
#[derive(Clone, Debug)]
pub struct ActiveReset {
    pub group: Vec<DeviceId>,
    /// When the first attempt was issued.
    pub issued: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
pub enum ResetOutcome {
    #[strum(serialize = "succeeded")]
    Succeeded,
    #[strum(serialize = "failed")]
    Failed,
    #[strum(serialize = "called off")]
    CalledOff,
}

/// The resets that targeted one chip since the agent started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ResetCounts {
    pub succeeded: u64,
    pub failed: u64,
    pub called_off: u64,
}

/// Why a reset cannot start now.
#[derive(Clone, Debug, PartialEq, Error)]
pub enum ResetBlocker {
    #[error("it is not known what a reset would hit on this board")]
    UnknownGroup,
    #[error("the node is paused")]
    Paused,
    #[error("a reset of {0} is under way")]
    OtherReset(DeviceId),
    #[error("its reset group is not idle: {0}")]
    NotIdle(String),
    #[error("the intent cannot be stored: {0}")]
    CannotStore(String),
}
