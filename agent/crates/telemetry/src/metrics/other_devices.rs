//! The readings of devices that the vendor's series do not describe.

use npu_hal::Quantity;

use super::families::Families;
use super::pcie;
use super::scrape::ScrapedChip;
use super::series::{self, Gauge};
use super::vendor::holder_names;

const GAUGES: [(Gauge, Quantity); 4] = [
    (series::CHIP_TEMPERATURE_CELSIUS, Quantity::Celsius),
    (series::CHIP_POWER_WATTS, Quantity::Watts),
    (series::CHIP_VOLTAGE_VOLTS, Quantity::Volts),
    (series::CHIP_DRIVER_BOUND, Quantity::DriverBound),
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
    series::CHIP_INFO.add(families, &facts, 1.0);
    for (gauge, quantity) in GAUGES {
        if let Some(value) = chip.fresh.get(quantity) {
            gauge.add(families, &chip.labels(&[]), value);
        }
    }
    pcie::chip(families, chip);
}
