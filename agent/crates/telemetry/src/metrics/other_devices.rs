//! The readings of devices that the vendor's series do not describe.

use npu_hal::Quantity;

use super::families::Families;
use super::pcie;
use super::scrape::ScrapedChip;
use super::vendor::holder_names;

/// The name, the reading and the help text.
#[rustfmt::skip]
const GAUGES: [(&str, Quantity, &str); 4] = [
    ("npu_agent_chip_temperature_celsius", Quantity::Celsius, "Temperature of the hottest sensor"),
    ("npu_agent_chip_power_watts", Quantity::Watts, "Power drawn"),
    ("npu_agent_chip_voltage_volts", Quantity::Volts, "Voltage of the core's supply"),
    ("npu_agent_chip_driver_bound", Quantity::DriverBound, "1 while the device has a kernel driver"),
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
    for (name, quantity, help) in GAUGES {
        if let Some(value) = chip.fresh.get(quantity) {
            families.gauge(name, help, &chip.labels(&[]), value);
        }
    }
    pcie::chip(families, chip);
}
