//! A device's link to the host. Ascend chips and plain PCI devices have the same series.

use npu_hal::{PcieError, PcieLinkError, Quantity};

use super::families::Families;
use super::scrape::ScrapedChip;
use super::series::{self, Gauge};

/// The metric, its reading, and the factor that converts the reading to the metric's unit.
const GAUGES: [(Gauge, Quantity, f64); 6] = [
    (series::CHIP_PCIE_TRANSFERS_PER_SECOND, Quantity::PcieGigatransfers, 1e9),
    (series::CHIP_PCIE_MAX_TRANSFERS_PER_SECOND, Quantity::PcieMaxGigatransfers, 1e9),
    (series::CHIP_PCIE_SLOT_MAX_TRANSFERS_PER_SECOND, Quantity::PcieSlotMaxGigatransfers, 1e9),
    (series::CHIP_PCIE_LANES, Quantity::PcieLanes, 1.0),
    (series::CHIP_PCIE_MAX_LANES, Quantity::PcieMaxLanes, 1.0),
    (series::CHIP_PCIE_SLOT_MAX_LANES, Quantity::PcieSlotMaxLanes, 1.0),
];
const ERRORS: [(&str, PcieError); 3] = [
    ("correctable", PcieError::Correctable),
    ("nonfatal", PcieError::NonFatal),
    ("fatal", PcieError::Fatal),
];

pub fn chip(families: &mut Families, chip: &ScrapedChip) {
    for (gauge, quantity, factor) in GAUGES {
        if let Some(value) = chip.fresh.get(quantity) {
            gauge.add(families, &chip.labels(&[]), value * factor);
        }
    }
    for (severity, class) in ERRORS {
        if let Some(count) = chip.fresh.get(Quantity::PcieErrors(class)) {
            series::CHIP_PCIE_ERRORS_TOTAL.add(
                families,
                &chip.labels(&[("severity", severity)]),
                count,
            );
        }
    }
    for kind in PcieLinkError::ALL {
        if let Some(count) = chip.fresh.get(Quantity::PcieLinkErrors(kind)) {
            series::CHIP_PCIE_LINK_ERRORS_TOTAL.add(
                families,
                &chip.labels(&[("kind", kind.name())]),
                count,
            );
        }
    }
}
