use serde::{Deserialize, Serialize};

use crate::{EccRecord, Error, OpticalModule, PartitionUse, PcieLinkError, Throttle};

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
    /// State, speed and traffic of the network ports. This group and those below it can take
    /// seconds to read.
    Traffic,
    Roce,
    Optical,
    Hccs,
    Pcie,
    Sio,
    Ub,
    /// The load and memory of each partition.
    Partitions,
    /// The addresses at which the memory has had errors.
    EccRecords,
    /// The width, state and error counters of the chip's links, without their traffic.
    LinkHealth,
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
            Self::Traffic => "traffic",
            Self::Roce => "roce",
            Self::Optical => "optical",
            Self::Hccs => "hccs",
            Self::Pcie => "pcie",
            Self::Sio => "sio",
            Self::Ub => "ub",
            Self::Partitions => "partitions",
            Self::EccRecords => "ecc-records",
            Self::LinkHealth => "link-health",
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
    /// Packets sent and received since boot.
    NetworkPackets,
    /// How many of the wired ports that lead to other chips are down.
    FabricPortsDown,
    /// How many network ports are down, on a chip that has several.
    NetworkPortsDown,
    /// 1 or 0: whether the device has a kernel driver.
    DriverBound,
    /// The speed of each lane of the link to the host, in GT/s.
    PcieGigatransfers,
    PcieMaxGigatransfers,
    PcieLanes,
    PcieMaxLanes,
    /// Errors counted since the kernel found the device.
    PcieErrors(PcieError),
    /// The most that the other end of the link to the host supports.
    PcieSlotMaxGigatransfers,
    PcieSlotMaxLanes,
    /// This and the counters below start again when the chip boots, and can wrap.
    PcieLinkErrors(PcieLinkError),
    /// By the number of the link to another chip.
    HccsCrcErrors(u8),
    HccsRetries(u8),
    /// Errors that a port's forward error correction has mended, in codewords or in bits. The
    /// port is an I/O die and a port, on a chip with several.
    FecCorrected(Option<(u8, u8)>),
    /// Codewords that it could not mend.
    FecUncorrected(Option<(u8, u8)>),
    /// How often the chip's own network port has gone down.
    LinkDowns,
    /// 1 or 0: whether every link to another chip is up with all its lanes.
    HccsHealthy,
    /// The working lanes of the link with this number.
    HccsLanes(u8),
    RatedCoreMegahertz,
    /// 1 for each cause that holds. It is read only while a loaded chip is below its rated clock.
    Throttled(Throttle),
}

/// The classes of PCIe Advanced Error Reporting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PcieError {
    Correctable,
    NonFatal,
    Fatal,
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

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Process {
    /// In the host's PID namespace.
    pub pid: u32,
    pub memory_bytes: u64,
    /// Host CPU time so far.
    pub cpu_milliseconds: Option<u64>,
    /// The runtime's id of its container.
    pub container: Option<String>,
}

/// A reading that the agent passes on without interpreting it, under the backend's name for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Detail {
    pub field: String,
    /// The position in the row, if the field is a row of numbers, such as one for each lane.
    pub index: Option<usize>,
    /// The I/O die and port, on a chip with several ports.
    pub port: Option<(u8, u8)>,
    pub value: f64,
}

/// One reading of a [`Group`]. What failed or is unsupported is left out, never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sample {
    pub values: Vec<(Quantity, f64)>,
    pub details: Vec<Detail>,
    pub processes: Option<Vec<Process>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub partitions: Vec<PartitionUse>,
    /// All that the chip has stored, in each sample of [`Group::EccRecords`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ecc_records: Option<Vec<EccRecord>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub optics: Vec<OpticalModule>,
    /// Calls that failed. Unsupported ones are not among them.
    pub errors: Vec<Error>,
    /// Calls that the chip does not support or has denied, whether or not they were made this time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused: Vec<Error>,
}

impl Sample {
    pub(crate) fn note(
        &mut self,
        field: &str,
        index: Option<usize>,
        port: Option<(u8, u8)>,
        value: impl Into<Option<f64>>,
    ) {
        if let Some(value) = value.into().filter(|value| value.is_finite()) {
            self.details.push(Detail { field: field.to_owned(), index, port, value });
        }
    }

    pub fn get(&self, quantity: Quantity) -> Option<f64> {
        self.values.iter().find(|(known, _)| *known == quantity).map(|(_, value)| *value)
    }
}
