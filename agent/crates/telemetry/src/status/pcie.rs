//! A device's link to the host, as `status` shows it.

use npu_agent_model::Fresh;
use npu_hal::{PcieError, Quantity};
use serde::{Deserialize, Serialize};

/// A PCI device's link to the host.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Pcie {
    /// The link's speed, in GT/s.
    pub gigatransfers: Option<f64>,
    /// The highest speed that the device supports, in GT/s.
    pub max_gigatransfers: Option<f64>,
    /// The link's width.
    pub lanes: Option<f64>,
    /// The greatest width that the device supports.
    pub max_lanes: Option<f64>,
    /// Correctable errors that the kernel has counted (AER) since it found the device.
    pub correctable_errors: Option<f64>,
    /// The same, for errors that are uncorrectable and not fatal.
    pub nonfatal_errors: Option<f64>,
    /// The same, for fatal errors.
    pub fatal_errors: Option<f64>,
}

impl Pcie {
    /// Returns `None` if nothing is known of the link.
    pub fn of(fresh: &Fresh) -> Option<Self> {
        let errors = |class| fresh.get(Quantity::PcieErrors(class));
        let link = Self {
            gigatransfers: fresh.get(Quantity::PcieGigatransfers),
            max_gigatransfers: fresh.get(Quantity::PcieMaxGigatransfers),
            lanes: fresh.get(Quantity::PcieLanes),
            max_lanes: fresh.get(Quantity::PcieMaxLanes),
            correctable_errors: errors(PcieError::Correctable),
            nonfatal_errors: errors(PcieError::NonFatal),
            fatal_errors: errors(PcieError::Fatal),
        };
        (link != Self::default()).then_some(link)
    }

    /// Speed, lanes, and the three counts of errors.
    pub fn cells(&self) -> [String; 5] {
        let number = |value: Option<f64>| value.map_or("-".to_owned(), |value| value.to_string());
        let out_of = |current, max| format!("{}/{}", number(current), number(max));
        [
            out_of(self.gigatransfers, self.max_gigatransfers) + " GT/s",
            out_of(self.lanes, self.max_lanes),
            number(self.correctable_errors),
            number(self.nonfatal_errors),
            number(self.fatal_errors),
        ]
    }
}
