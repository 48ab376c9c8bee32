//! The signs that a chip is wearing out or running slowly, although its driver reports no fault.

use crate::policy::Check;

/// What a detector has found. One kind of reason has several of these where the remedy differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Degradation {
    Overheated,
    PowerLimited,
    /// The clock is low under load, and neither heat nor power is known to be the cause.
    Slowed,
    /// The vendor allows such a chip to stay in use.
    MemoryWorn,
    /// The vendor advises replacing such a chip.
    MemoryWornOut,
    /// A link to another chip, which runs on the board.
    FabricLink,
    /// A network port's link, which has a cable.
    NetworkLink,
    LinkFlapping,
    Pcie,
    Optics,
}

impl Degradation {
    /// Every name that [`Self::kind`] gives.
    pub const KINDS: [&str; 6] =
        ["throttled", "memory-wear", "link-degraded", "link-flapping", "pcie-degraded", "optics"];

    pub fn check(self) -> Check {
        match self {
            Self::Overheated | Self::PowerLimited | Self::Slowed => Check::Throttled,
            Self::MemoryWorn | Self::MemoryWornOut => Check::MemoryWear,
            Self::FabricLink | Self::NetworkLink => Check::LinkDegraded,
            Self::LinkFlapping => Check::LinkFlapping,
            Self::Pcie => Check::PcieDegraded,
            Self::Optics => Check::Optics,
        }
    }

    /// The name of the reason, which is also its name in the policy.
    pub fn kind(self) -> &'static str {
        self.check().into()
    }

    /// What is wrong, without figures, so that the text stays the same while the reason lasts.
    pub fn summary(self) -> &'static str {
        match self {
            Self::Overheated => "the chip runs slowly because it is too hot",
            Self::PowerLimited => "the chip runs slowly because its power is limited",
            Self::Slowed => "the chip runs below its rated clock under load",
            Self::MemoryWorn => "the chip has retired many pages of its memory",
            Self::MemoryWornOut => "the chip's memory is worn out",
            Self::FabricLink => "a link to another chip has lost lanes or has many errors",
            Self::NetworkLink => "the network link has errors that it cannot correct",
            Self::LinkFlapping => "a link drops again and again",
            Self::Pcie => "the PCIe link is narrow, slow or has many errors",
            Self::Optics => "an optical module's signal is out of range",
        }
    }
}
