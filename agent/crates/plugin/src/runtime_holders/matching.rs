//! Works out which chips and vNPUs the runtime's containers have.

use std::iter::once;

use npu_agent_api::runtime::RunningContainer;
use npu_agent_engine::RuntimeHolder;
use npu_agent_model::Snapshot;
use npu_hal::{Access, DeviceId};

/// Each holder of a device is a series. This is as many as can share a chip.
const MAX_HOLDERS: usize = 100;

/// A chip or a vNPU, and the two ways in which a container can have it.
struct Target<'a> {
    chip: &'a DeviceId,
    vnpu: Option<u32>,
    access: &'a Access,
}

impl Target<'_> {
    /// The nodes that all chips share come before the device's own.
    fn has_node_in(&self, container: &RunningContainer) -> bool {
        self.access.nodes.last().is_some_and(|own| container.devices.nodes.contains(&own.container))
    }

    fn is_named_by(&self, container: &RunningContainer) -> bool {
        let Some(hook) = &self.access.runtime else { return false };
        container.devices.numbers.iter().any(|range| range.contains(&hook.number))
    }
}

/// The variable in which a container names its chips. `None` if the node has no such chips.
pub fn list_variable(snapshot: &Snapshot) -> Option<String> {
    let hook = snapshot.chips.iter().find_map(|chip| chip.device.access.runtime.as_ref())?;
    Some(hook.list_variable.clone())
}

/// Any pod can set the variable, so it counts only for a container that has no chip's node, and
/// for a device whose node no container has.
pub fn holders(containers: &[RunningContainer], snapshot: &Snapshot) -> Vec<RuntimeHolder> {
    let targets = targets(snapshot);
    let (with_nodes, without_nodes): (Vec<_>, Vec<_>) = containers
        .iter()
        .partition(|container| targets.iter().any(|target| target.has_node_in(container)));
    let mut holders = Vec::new();
    for target in &targets {
        let mut found: Vec<_> =
            with_nodes.iter().filter(|container| target.has_node_in(container)).collect();
        if found.is_empty() {
            found.extend(without_nodes.iter().filter(|container| target.is_named_by(container)));
        }
        holders.extend(found.into_iter().take(MAX_HOLDERS).map(|container| RuntimeHolder {
            chip: target.chip.clone(),
            vnpu: target.vnpu,
            container: container.name.clone(),
            container_id: container.id.clone(),
        }));
    }
    holders
}

/// Devices that the vendor's runtime does not know, such as those of a PCI rule, are left out.
fn targets(snapshot: &Snapshot) -> Vec<Target<'_>> {
    let mut targets = Vec::new();
    for view in snapshot.chips.iter().filter(|chip| chip.device.access.runtime.is_some()) {
        let chip = &view.device.id;
        let vnpus = view.partitions.iter().map(|vnpu| Target {
            chip,
            vnpu: Some(vnpu.partition.number),
            access: &vnpu.partition.access,
        });
        targets.extend(once(Target { chip, vnpu: None, access: &view.device.access }).chain(vnpus));
    }
    targets
}
