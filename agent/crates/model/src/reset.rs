//! What the core and the probe tell each other about a hot reset.

use std::fmt;

use npu_hal::{DeviceId, ResetChannel};
use serde::{Deserialize, Serialize};
use thiserror::Error;

use crate::excerpt::abridged;
use crate::printable::printable;
use crate::time::Moment;

/// A node can have hundreds of pods on shares. Those past this length are only counted.
const MAX_LIST_BYTES: usize = 2000;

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

/// One reason why a reset cannot start now.
#[derive(Clone, Debug, PartialEq, Error)]
pub enum ResetBlocker {
    #[error("it is not known what a reset would hit on this board")]
    UnknownGroup,
    #[error("the node is paused")]
    Paused,
    #[error("a reset of {0} is under way")]
    OtherReset(DeviceId),
    #[error("its reset group is not idle: {}", bounded_list(.0))]
    NotIdle(Vec<String>),
    #[error("the intent cannot be stored: {0}")]
    CannotStore(String),
}

/// All that blocks a reset. It is never empty.
#[derive(Clone, Debug, PartialEq)]
pub struct ResetBlockers(pub Vec<ResetBlocker>);

impl ResetBlockers {
    /// Whether the reset could start if its group were idle.
    pub fn only_not_idle(&self) -> bool {
        matches!(self.0[..], [ResetBlocker::NotIdle(_)])
    }
}

impl fmt::Display for ResetBlockers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let texts: Vec<_> = self.0.iter().map(ToString::to_string).collect();
        f.write_str(&texts.join("; "))
    }
}

fn bounded_list(items: &[String]) -> String {
    let mut list = String::new();
    for (index, item) in items.iter().enumerate() {
        if list.len() >= MAX_LIST_BYTES {
            return format!("{list}, and {} more", items.len() - index);
        }
        if index > 0 {
            list.push_str(", ");
        }
        list.push_str(&printable(&abridged(item)));
    }
    list
}
