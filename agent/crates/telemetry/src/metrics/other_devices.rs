//! The readings of devices that the vendor's series do not describe.

use npu_hal::{PcieError, Quantity};

use super::families::Families;
use super::scrape::ScrapedChip;
use super::vendor::holder_names;

/// The name, the reading, the factor that converts it to the name's unit, and the help text.
#[rustfmt::skip]
const GAUGES: [(&str, Quantity, f64, &str); 8] = [
    ("npu_agent_chip_temperature_celsius", Quantity::Celsius, 1.0, "Temperature of the hottest sensor"),
    ("npu_agent_chip_power_watts", Quantity::Watts, 1.0, "Power drawn"),
    ("npu_agent_chip_voltage_volts", Quantity::Volts, 1.0, "Voltage of the core's supply"),
    ("npu_agent_chip_driver_bound", Quantity::DriverBound, 1.0, "1 while the device has a kernel driver"),
    ("npu_agent_chip_pcie_transfers_per_second", Quantity::PcieGigatransfers, 1e9, "Speed of each lane of the link"),
    ("npu_agent_chip_pcie_max_transfers_per_second", Quantity::PcieMaxGigatransfers, 1e9, "The highest speed that the device supports"),
    ("npu_agent_chip_pcie_lanes", Quantity::PcieLanes, 1.0, "Width of the link"),
    ("npu_agent_chip_pcie_max_lanes", Quantity::PcieMaxLanes, 1.0, "The greatest width that the device supports"),
];
const ERRORS: [(&str, PcieError); 3] = [
    ("correctable", PcieError::Correctable),
    ("nonfatal", PcieError::NonFatal),
    ("fatal", PcieError::Fatal),
];

pub fn chip(families: &mut Families, chip: &ScrapedChip) {
    let device = &chip.view.device;
    let [container, namespace, pod] = holder_names(&chip.view.holders);
    let facts = chip.labels(&[
        ("resource", &device.resource),
        ("model", &device.identity.name),
        ("pci_address", device.identity.pci_address.as_deref().unwrap_or_default()),
        ("namespace", namespace),
        ("pod_name", pod),
        ("container_name", container),
    ]);
    families.gauge("npu_agent_chip_info", "What a device is, and who has it", &facts, 1.0);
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
}
