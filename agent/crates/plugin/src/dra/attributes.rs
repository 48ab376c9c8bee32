//! A device as a ResourceSlice describes it. Claims select by these names, so none may change.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{self as api, DeviceAttribute, DeviceCapacity};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use npu_agent_model::BackendCapabilities;
use npu_hal::{Device, Host};

use super::device::ClaimableDevice;
use super::truncate::truncated;

/// Kubernetes allows a device 32 attributes and capacities in all.
const MAX_TEMPLATES: usize = 12;
/// Kubernetes' limit for an attribute's name.
const MAX_NAME_BYTES: usize = 32;

type Attributes = BTreeMap<String, DeviceAttribute>;

pub fn describe(device: ClaimableDevice, host: &Host, dynamic_vnpu: bool) -> api::Device {
    let mut attributes = text_attributes(device, host);
    attributes.extend(number_attributes(&device.chip.device));
    if dynamic_vnpu && device.partition.is_none() {
        attributes.extend(template_attributes(&device.chip.device));
    }
    if device.chip.device.modes.tied_to_group {
        let needs_pair = DeviceAttribute { bool: Some(true), ..Default::default() };
        attributes.insert("needsPair".to_owned(), needs_pair);
    }
    let capacity = capacity(device);
    api::Device {
        name: device.name(),
        attributes: Some(attributes),
        capacity: if capacity.is_empty() { None } else { Some(capacity) },
        ..api::Device::default()
    }
}

fn text_attributes(device: ClaimableDevice, host: &Host) -> Attributes {
    let chip = &device.chip.device;
    let identity = &chip.identity;
    let backend = BackendCapabilities::of(chip.backend);
    let pcie_root = identity.pci_address.as_deref().and_then(|address| pcie_root(host, address));
    let texts = [
        ("type", Some(if device.partition.is_some() { "vnpu" } else { backend.claim_type })),
        // Devices that are not Ascend chips have no vendor's attribute that tells one kind from
        // another, so they get the resource name from their rule in the settings.
        ("resource", (!backend.in_mindcluster).then_some(chip.resource.as_str())),
        ("model", Some(identity.name.as_str())),
        ("deviceType", Some(identity.family.as_str())),
        ("board", identity.board.as_deref()),
        ("uuid", identity.uuid.as_deref()),
        ("template", device.template().map(|template| template.name.as_str())),
        ("resource.kubernetes.io/pcieRoot", pcie_root.as_deref()),
    ];
    let mut attributes = Attributes::new();
    for (name, text) in texts {
        if let Some(text) = text.filter(|text| !text.is_empty()) {
            let string = Some(truncated(text).to_owned());
            attributes.insert(name.to_owned(), DeviceAttribute { string, ..Default::default() });
        }
    }
    attributes
}

fn number_attributes(chip: &Device) -> Attributes {
    let numbers = [
        ("physicId", Some(chip.physical.0)),
        ("numaNode", chip.numa_node),
        ("hccsGroup", chip.wiring.map(|wiring| wiring.domain)),
        ("module", chip.card.map(|address| address.card.0)),
        // The driver says -1 for a server that is in no super pod.
        ("superPod", chip.super_pod.map(|place| place.id).filter(|id| id.cast_signed() >= 0)),
    ];
    let mut attributes = Attributes::new();
    for (name, number) in numbers {
        if let Some(number) = number {
            let int = Some(number.into());
            attributes.insert(name.to_owned(), DeviceAttribute { int, ..Default::default() });
        }
    }
    attributes
}

/// `makes_<template>` for each kind of vNPU that can be created on the chip.
fn template_attributes(chip: &Device) -> Attributes {
    let mut attributes = Attributes::new();
    for template in chip.templates.iter().take(MAX_TEMPLATES) {
        let suffix =
            template.name.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
        let name = format!("makes_{suffix}");
        if name.len() <= MAX_NAME_BYTES {
            attributes.insert(name, DeviceAttribute { bool: Some(true), ..Default::default() });
        }
    }
    attributes
}

fn capacity(device: ClaimableDevice) -> BTreeMap<String, DeviceCapacity> {
    let identity = &device.chip.device.identity;
    let (cores, memory_mib) = match device.template() {
        Some(template) => (Some(template.cores), Some(template.memory_mib)),
        None => (
            identity.cores.or(identity.splittable_cores).filter(|cores| *cores > 0),
            identity.ddr_mib.or(identity.hbm_mib),
        ),
    };
    let mut capacity = BTreeMap::new();
    if let Some(cores) = cores {
        let value = canonical_quantity(cores.into(), 1000, ["", "k"]);
        capacity.insert("cores".to_owned(), DeviceCapacity { value, ..Default::default() });
    }
    if let Some(mib) = memory_mib.filter(|mib| *mib > 0) {
        let value = canonical_quantity(mib, 1024, ["Mi", "Gi"]);
        capacity.insert("memory".to_owned(), DeviceCapacity { value, ..Default::default() });
    }
    capacity
}

/// The form in which the API server returns a quantity, so that a slice that is read back equals
/// the one that was written. One `larger_unit` is `step` times one `unit`.
fn canonical_quantity(amount: u64, step: u64, [unit, larger_unit]: [&str; 2]) -> Quantity {
    if amount > 0 && amount.is_multiple_of(step) {
        Quantity(format!("{}{larger_unit}", amount / step))
    } else {
        Quantity(format!("{amount}{unit}"))
    }
}

/// The first directory of the device's path under `/sys/devices`, such as `pci0000:c0`.
fn pcie_root(host: &Host, address: &str) -> Option<String> {
    let path = host.locate(format!("/sys/bus/pci/devices/{address}"))?;
    let relative = path.strip_prefix(host.locate("/sys/devices")?).ok()?;
    let first = relative.iter().next()?.to_str()?;
    first.starts_with("pci").then(|| first.to_owned())
}
