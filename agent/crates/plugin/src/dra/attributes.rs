//! A device as a ResourceSlice describes it. Claims select by these names, so none may change.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{self as api, DeviceAttribute, DeviceCapacity};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use npu_hal::Host;

use super::claim::excerpt;
use super::unit::Unit;
use npu_agent_model::BackendCapabilities;

/// Kubernetes allows 32 attributes and capacities in all, and 32 characters in a name.
const MAX_TEMPLATES: usize = 12;
const MAX_NAME: usize = 32;

pub fn describe(unit: Unit, pcie_root: Option<&str>, makes_partitions: bool) -> api::Device {
    let (device, template) = (&unit.chip.device, unit.template());
    let identity = &device.identity;
    let traits = BackendCapabilities::of(device.backend);
    let texts = [
        ("type", Some(if unit.partition.is_some() { "vnpu" } else { traits.claim_type })),
        // Its rule's name for it, where no vendor's attribute tells one kind from another.
        ("resource", (!traits.in_mindcluster).then_some(device.resource.as_str())),
        ("model", Some(identity.name.as_str())),
        ("deviceType", Some(identity.family.as_str())),
        ("board", identity.board.as_deref()),
        ("uuid", identity.uuid.as_deref()),
        ("template", template.map(|it| it.name.as_str())),
        ("resource.kubernetes.io/pcieRoot", pcie_root),
    ];
    let numbers = [
        ("physicId", Some(device.physical.0)),
        ("numaNode", device.numa_node),
        ("hccsGroup", device.wiring.map(|it| it.domain)),
        ("module", device.card.map(|it| it.card.0)),
        // The driver says -1 for a server that is in none.
        ("superPod", device.super_pod.map(|it| it.id).filter(|id| id.cast_signed() >= 0)),
    ];
    let texts = texts.into_iter().filter_map(|(name, text)| {
        let string = Some(excerpt(text.filter(|it| !it.is_empty())?).to_owned());
        Some((name.to_owned(), DeviceAttribute { string, ..Default::default() }))
    });
    let numbers = numbers.into_iter().filter_map(|(name, number)| {
        Some((name.to_owned(), DeviceAttribute { int: Some(number?.into()), ..Default::default() }))
    });
    let makes = (device.templates.iter().take(MAX_TEMPLATES))
        .filter(|_| makes_partitions && unit.partition.is_none())
        .map(|it| format!("makes_{}", it.name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")))
        .filter(|name| name.len() <= MAX_NAME)
        .map(|name| (name, DeviceAttribute { bool: Some(true), ..Default::default() }));

    let (cores, memory_mib) = match template {
        Some(template) => (Some(template.cores), Some(template.memory_mib)),
        None if unit.partition.is_some() => (None, None),
        None => (
            identity.cores.or(identity.splittable_cores).filter(|it| *it > 0),
            identity.ddr_mib.or(identity.hbm_mib),
        ),
    };
    let amounts = [
        ("cores", cores.map(|it| canonical(it.into(), 1000, ["", "k"]))),
        ("memory", memory_mib.filter(|it| *it > 0).map(|it| canonical(it, 1024, ["Mi", "Gi"]))),
    ];
    let capacity = BTreeMap::from_iter(amounts.into_iter().filter_map(|(name, value)| {
        Some((name.to_owned(), DeviceCapacity { value: value?, ..Default::default() }))
    }));
    api::Device {
        name: unit.name(),
        attributes: Some(texts.chain(numbers).chain(makes).collect()),
        capacity: Some(capacity).filter(|it| !it.is_empty()),
        ..api::Device::default()
    }
}

/// As the API server gives it back, so that a slice compares equal to what was written.
fn canonical(amount: u64, step: u64, [unit, next]: [&str; 2]) -> Quantity {
    Quantity(match amount > 0 && amount.is_multiple_of(step) {
        true => format!("{}{next}", amount / step),
        false => format!("{amount}{unit}"),
    })
}

/// Such as `pci0000:c0`: the first folder of the path that sysfs gives the device.
pub fn pcie_root(host: &Host, address: &str) -> Option<String> {
    let path = host.locate(format!("/sys/bus/pci/devices/{address}"))?;
    let first = path.strip_prefix(host.locate("/sys/devices")?).ok()?.iter().next()?;
    first.to_str().filter(|it| it.starts_with("pci")).map(str::to_owned)
}
