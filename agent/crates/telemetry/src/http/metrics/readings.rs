//! The readings of devices that the vendor's series do not describe.

use npu_hal::{PcieError, Quantity};

use super::page::Page;
use npu_agent_model::ChipView;
use npu_agent_model::Fresh;

/// With the factor that gives the name's unit.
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

pub fn chip(page: &mut Page, chip: &ChipView, fresh: &Fresh) {
    let (device, physical) = (&chip.device, chip.device.physical.to_string());
    let (name, id) = (("chip", device.id.0.as_str()), ("id", physical.as_str()));
    let [container, namespace, pod] = super::vendor::names(&chip.holders);
    let facts = [
        name,
        id,
        ("resource", &device.resource),
        ("model", &device.identity.name),
        ("pci_address", device.identity.pci_address.as_deref().unwrap_or_default()),
        ("namespace", namespace),
        ("pod_name", pod),
        ("container_name", container),
    ];
    page.gauge("npu_agent_chip_info", "What a device is, and who has it", &facts, 1.0);
    for (series, quantity, factor, help) in GAUGES {
        if let Some(value) = fresh.get(quantity) {
            page.gauge(series, help, &[name, id], value * factor);
        }
    }
    for (severity, class) in ERRORS {
        if let Some(count) = fresh.get(Quantity::PcieErrors(class)) {
            let (help, labels) = (
                "AER errors since the kernel found the device",
                [name, id, ("severity", severity)],
            );
            page.counter("npu_agent_chip_pcie_errors_total", help, &labels, count);
        }
    }
}
