//! What an operator can ask for on the command line, and what comes of it.

use npu_hal::{BackendKind, Device, DeviceId};
use serde::{Deserialize, Serialize};

use crate::pod::PodName;
use crate::reason::Cause;
use crate::reset::ResetBlockers;

pub const MAX_NOTE_CHARACTERS: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Cordon { note: Option<String> },
    Uncordon,
    Release,
    Reset,
    Test,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CommandOutcome {
    Cordoned {
        chip: DeviceId,
        running: Vec<PodName>,
    },
    Released {
        chip: DeviceId,
        effect: ReleaseEffect,
        still_withheld: Option<Cause>,
    },
    /// A missing chip was released, so the agent no longer knows it.
    Forgotten {
        chip: DeviceId,
    },
    TestScheduled {
        chip: DeviceId,
    },
    ResetScheduled {
        chip: DeviceId,
        group_size: usize,
    },
}

/// What `uncordon` or `release` found to lift.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReleaseEffect {
    Uncordoned,
    WasNotCordoned,
    Released,
    WasNotSeparated,
    /// Its separation is lifted, and it still has to pass the acceptance test.
    ReleasedToTest,
    TestWaived,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CommandError {
    NoChips,
    UnknownChip { name: String, known: Vec<DeviceId> },
    AmbiguousChip { name: String, known: Vec<DeviceId> },
    NoteTooLong,
    CannotTest { chip: DeviceId, why: String },
    CannotReset { chip: DeviceId, blockers: ResetBlockers },
}

/// Whether `name` is a chip's id in any letter case or, under the primary driver, its physical id.
pub fn is_called(device: &Device, name: &str, primary: Option<BackendKind>) -> bool {
    let has_number = primary.is_none_or(|primary| primary == device.backend);
    device.id.0.eq_ignore_ascii_case(name) || (has_number && name.parse() == Ok(device.physical.0))
}
