//! The readings that show a chip wearing out or slowing down, where one number is not enough.

use serde::{Deserialize, Serialize};

/// Why a chip's cores run below their rated clock. Several causes can hold at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Throttle {
    /// The cores have had no work for a while. This is normal.
    Idle,
    Heat,
    /// The sustained or the transient current is too high.
    Current,
    /// The mainboard's power limit was passed.
    BoardPower,
    SupplyNoise,
    /// The server's management controller caps power.
    PowerCap,
    /// The chip manages its power by its load.
    LoadManagement,
    /// A cause that the backend does not know.
    Other,
}

impl Throttle {
    pub const ALL: [Self; 8] = [
        Self::Idle,
        Self::Heat,
        Self::Current,
        Self::BoardPower,
        Self::SupplyNoise,
        Self::PowerCap,
        Self::LoadManagement,
        Self::Other,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Heat => "heat",
            Self::Current => "current",
            Self::BoardPower => "board-power",
            Self::SupplyNoise => "supply-noise",
            Self::PowerCap => "power-cap",
            Self::LoadManagement => "load-management",
            Self::Other => "other",
        }
    }
}

/// What a chip itself counts on its link to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum PcieLinkError {
    /// Errors of the physical layer's receiver.
    Receive,
    /// Packets that failed the link's CRC.
    Lcrc,
    /// Packets that were sent again.
    Retry,
}

impl PcieLinkError {
    pub const ALL: [Self; 3] = [Self::Receive, Self::Lcrc, Self::Retry];

    pub fn name(self) -> &'static str {
        match self {
            Self::Receive => "receive",
            Self::Lcrc => "lcrc",
            Self::Retry => "retry",
        }
    }
}

/// An address at which the memory has had errors, as the chip has stored it.
///
/// The vendor does not publish how the three words that place the address are packed. They can be
/// compared, and passed on in a ticket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EccRecord {
    pub multi_bit: bool,
    pub address: u64,
    pub stack_and_channel: u32,
    pub row_and_column: u32,
    pub sid_and_bank: u32,
    /// How many errors the address has had.
    pub count: u32,
    /// By the chip's own clock.
    pub unix_seconds: i64,
}

/// What is plugged into a network port. A copper cable is present, and has no lanes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OpticalModule {
    /// The I/O die and port, on a chip with several ports.
    pub port: Option<(u8, u8)>,
    pub present: bool,
    pub sent: Light,
    pub received: Light,
    /// The received signal's ratio to noise, for each lane that has a reading.
    pub snr_decibels: Vec<f64>,
}

/// The light that goes one way through an optical module.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Light {
    /// For each lane that has a reading.
    pub milliwatts: Vec<f64>,
    /// The module's own warning limits, in mW.
    pub low: Option<f64>,
    pub high: Option<f64>,
}
