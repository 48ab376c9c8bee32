//! How bad a fault is, and what follows for its chip.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumCount, IntoStaticStr, VariantArray};

/// What a reason does to its chip, mildest first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Impact {
    Report,
    /// The chip takes no new work.
    Withhold,
    /// Running work must leave, too. Only a report from the driver may lead to this.
    Evict,
}

impl Impact {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// How a fault is handled, mildest first. Each is shown under the vendor's name for it.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    EnumCount,
    IntoStaticStr,
    VariantArray,
)]
pub enum Level {
    #[strum(serialize = "NotHandleFault")]
    NotHandle,
    #[strum(serialize = "SubHealthFault")]
    SubHealth,
    RestartRequest,
    RestartBusiness,
    #[strum(serialize = "FreeRestartNPU")]
    FreeRestart,
    #[strum(serialize = "RestartNPU")]
    Restart,
    #[strum(serialize = "PreSeparateNPU")]
    PreSeparate,
    #[strum(serialize = "SeparateNPU")]
    Separate,
    #[strum(serialize = "ManuallySeparateNPU")]
    ManuallySeparate,
}

impl Level {
    pub const ALL: &[Self] = <Self as VariantArray>::VARIANTS;
    pub const COUNT: usize = <Self as EnumCount>::COUNT;

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Every level with its name, mildest first.
    pub fn named() -> [(&'static str, Self); Self::COUNT] {
        std::array::from_fn(|index| (Self::ALL[index].name(), Self::ALL[index]))
    }

    /// Whether a fault of this level needs a reset to clear.
    pub fn wants_reset(self) -> bool {
        (Self::RestartRequest..=Self::Restart).contains(&self)
    }

    /// The level with the greater impact. `PreSeparateNPU` sorts above the restart levels but
    /// does less, so comparing levels alone would hide a restart.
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
