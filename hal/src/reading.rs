use serde::{Deserialize, Serialize};

use crate::Error;

/// Measurements that are read together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Group {
    Utilization,
    /// Temperature, power, voltage and frequency.
    Sensors,
    Memory,
    Ecc,
    Processes,
    /// The chip's own network port.
    Network,
}

impl Group {
    pub fn name(self) -> &'static str {
        match self {
            Self::Utilization => "utilization",
            Self::Sensors => "sensors",
            Self::Memory => "memory",
            Self::Ecc => "ecc",
            Self::Processes => "processes",
            Self::Network => "network",
        }
    }
}

/// What a number measures, and in which unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Quantity {
    CorePercent,
    VectorPercent,
    CubePercent,
    OverallPercent,
    Celsius,
    /// Where the card has one sensor, the whole card's draw on each of its chips.
    Watts,
    Volts,
    CoreMegahertz,
    TotalMebibytes(Memory),
    UsedMebibytes(Memory),
    HbmUsedPercent,
    HbmBandwidthPercent,
    HbmCelsius,
    Ecc(Memory, EccCounter),
    /// 1 or 0.
    LinkUp,
    /// Sent and received since boot.
    NetworkPackets,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Memory {
    Hbm,
    Ddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum EccCounter {
    /// 1 or 0.
    Enabled,
    SingleBit,
    DoubleBit,
    LifetimeSingleBit,
    LifetimeDoubleBit,
    SingleBitPagesRetired,
    DoubleBitPagesRetired,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Process {
    /// In the host's PID namespace.
    pub pid: u32,
    pub memory_bytes: u64,
    /// Host CPU time so far.
    pub cpu_milliseconds: Option<u64>,
}

/// One reading of a [`Group`]. What failed or is unsupported is left out, never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sample {
    pub values: Vec<(Quantity, f64)>,
    pub processes: Option<Vec<Process>>,
    /// Calls that failed. Unsupported ones are not among them.
    pub errors: Vec<Error>,
}

impl Sample {
    pub fn get(&self, quantity: Quantity) -> Option<f64> {
        self.values.iter().find(|(known, _)| *known == quantity).map(|(_, value)| *value)
    }
}
