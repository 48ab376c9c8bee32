//! The formats of Huawei's MindCluster, without I/O. The core knows none of them.

pub mod admission;
pub mod device_info;
mod fields;
pub mod host_faults;
pub mod level_list;
pub mod node_info;
pub mod node_metadata;
pub mod pod_annotations;
pub mod policy_documents;
pub mod portions;
pub mod recover_labels;
pub mod separations;
pub mod soft_share;
pub mod switch_faults;
#[cfg(test)]
mod tests;

use npu_hal::Device;

use npu_agent_model::{Snapshot, BackendCapabilities};

const A3: &str = "Ascend910A3";
const A950: &str = "Ascend950";

pub fn covers(device: &Device) -> bool {
    BackendCapabilities::of(device.backend).in_mindcluster
}

/// The node as the vendor's software knows it. All that is in this module expects no other devices.
pub fn view(snapshot: &Snapshot) -> Snapshot {
    let mut view = snapshot.clone();
    view.chips.retain(|chip| covers(&chip.device));
    view.drivers.retain(|driver, _| BackendCapabilities::of(*driver).in_mindcluster);
    view.awaited.clear();
    if view.primary.take_if(|driver| !BackendCapabilities::of(*driver).in_mindcluster).is_some() {
        (view.driver_version, view.complete) = (None, false);
    }
    view
}

/// The 910 line, which alone has a network verdict and rank tables.
fn trains(device: &Device) -> bool {
    !device.identity.family.starts_with("Ascend310")
}

/// The resource less the card's product, which mixed insert adds.
fn family_resource(device: &Device) -> &str {
    device.resource.split('-').next().unwrap_or_default()
}

fn is_duo(device: &Device) -> bool {
    device.identity.board.as_deref() == Some("Atlas 300I Duo")
}

/// A node's place in its super pod. Consumers take -2 for "could not be read".
struct Place {
    super_pod: i32,
    server: i32,
    /// Only where the super pod has racks.
    rack: Option<i32>,
}

impl Place {
    fn of<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Self {
        let found = devices.into_iter().find_map(|device| Some((device, device.super_pod?)));
        found.map_or(Self { super_pod: -2, server: -2, rack: None }, |(device, pod)| Self {
            super_pod: pod.id.cast_signed(),
            server: pod.server_index.cast_signed(),
            rack: (device.identity.family == A950 && matches!(pod.kind, 1 | 2))
                .then_some(pod.rack.cast_signed()),
        })
    }
}

/// Consumers sort ids as text, so `-10` comes before `-2`.
fn join<'a>(ids: impl IntoIterator<Item = &'a npu_hal::DeviceId>) -> String {
    let sorted: std::collections::BTreeSet<_> = ids.into_iter().map(|id| id.0.as_str()).collect();
    Vec::from_iter(sorted).join(",")
}

pub fn split(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}
