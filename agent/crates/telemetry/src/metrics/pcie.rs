//! A device's link to the host. Ascend chips and plain PCI devices have the same series.

use npu_hal::{PcieError, PcieLinkError, Quantity};

use super::families::Families;
use super::scrape::ScrapedChip;

/// The name, the reading, the factor that converts it to the name's unit, and the help text.
#[rustfmt::skip]
const GAUGES: [(&str, Quantity, f64, &str); 6] = [
    ("npu_agent_chip_pcie_transfers_per_second", Quantity::PcieGigatransfers, 1e9, "Speed of each lane of the link"),
    ("npu_agent_chip_pcie_max_transfers_per_second", Quantity::PcieMaxGigatransfers, 1e9, "The highest speed that the device supports"),
    ("npu_agent_chip_pcie_slot_max_transfers_per_second", Quantity::PcieSlotMaxGigatransfers, 1e9, "The highest speed that the slot supports"),
    ("npu_agent_chip_pcie_lanes", Quantity::PcieLanes, 1.0, "Width of the link"),
    ("npu_agent_chip_pcie_max_lanes", Quantity::PcieMaxLanes, 1.0, "The greatest width that the device supports"),
    ("npu_agent_chip_pcie_slot_max_lanes", Quantity::PcieSlotMaxLanes, 1.0, "The greatest width that the slot supports"),
];
const ERRORS: [(&str, PcieError); 3] = [
    ("correctable", PcieError::Correctable),
    ("nonfatal", PcieError::NonFatal),
    ("fatal", PcieError::Fatal),
];

pub fn chip(families: &mut Families, chip: &ScrapedChip) {
    for (name, quantity, factor, help) in GAUGES {
        if let Some(value) = chip.fresh.get(quantity) {
            families.gauge(name, help, &chip.labels(&[]), value * factor);
        }
    }
    for (severity, class) in ERRORS {
        if let Some(count) = chip.fresh.get(Quantity::PcieErrors(class)) {
            families.counter(
                "npu_agent_chip_pcie_errors_total",
                "AER errors since the kernel found the device",
                &chip.labels(&[("severity", severity)]),
                count,
            );
        }
    }
    for kind in PcieLinkError::ALL {
        if let Some(count) = chip.fresh.get(Quantity::PcieLinkErrors(kind)) {
            families.counter(
                "npu_agent_chip_pcie_link_errors_total",
                "Errors that the chip has counted on its PCIe link",
                &chip.labels(&[("kind", kind.name())]),
                count,
            );
        }
    }
}
