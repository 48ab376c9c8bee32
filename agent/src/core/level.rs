use std::fmt;

use serde::{Deserialize, Serialize};

use super::Impact;

/// How a fault is handled, mildest first. The names are the ones that operators know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Level {
    NotHandle,
    SubHealth,
    RestartRequest,
    RestartBusiness,
    FreeRestart,
    Restart,
    PreSeparate,
    Separate,
    ManuallySeparate,
}

impl Level {
    pub const NAMES: [(&str, Self); 9] = [
        ("NotHandleFault", Self::NotHandle),
        ("SubHealthFault", Self::SubHealth),
        ("RestartRequest", Self::RestartRequest),
        ("RestartBusiness", Self::RestartBusiness),
        ("FreeRestartNPU", Self::FreeRestart),
        ("RestartNPU", Self::Restart),
        ("PreSeparateNPU", Self::PreSeparate),
        ("SeparateNPU", Self::Separate),
        ("ManuallySeparateNPU", Self::ManuallySeparate),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }

    /// Whether a reset is the cure.
    pub fn wants_reset(self) -> bool {
        (Self::RestartRequest..=Self::Restart).contains(&self)
    }

    /// The worse of two. `PreSeparateNPU` ranks above the restart levels, and must not hide one.
    pub fn worse(self, other: Self) -> Self {
        std::cmp::max_by_key(self, other, |level| (level.impact(), *level))
    }

    pub fn impact(self) -> Impact {
        match self {
            Self::NotHandle | Self::SubHealth => Impact::Report,
            Self::PreSeparate => Impact::Withhold,
            _ => Impact::Evict,
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
