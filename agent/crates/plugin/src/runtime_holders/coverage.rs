//! Whether kubelet accounts for every chip that is in use, so that the runtime need not be asked.

use npu_agent_engine::NodeReader;
use npu_agent_model::{ChipView, KubeletId, Mode, ShareId, Snapshot};
use npu_kubelet::pod_resources::{ContainerDevices, PodResources};

/// How the resources of Ascend chips begin, in lower case, whichever plugin offers them.
const RESOURCE_PREFIXES: [&str; 2] = ["huawei.com/ascend", "huawei.com/npu"];

/// How much of the node's allocations kubelet's listing explains.
#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    NotListedYet,
    Complete,
    /// Kubelet cannot be asked, or lists ids that name no chip. HAMi's plugin, for one, offers
    /// `huawei.com/Ascend910B3` with ids that are a die id and a number, and chooses the chip itself.
    Incomplete,
}

impl Coverage {
    pub fn of(pods: &[PodResources], snapshot: &Snapshot) -> Self {
        let containers = pods.iter().flat_map(|pod| &pod.containers);
        let mut devices = containers.flat_map(|container| &container.devices);
        if devices.any(|devices| is_unexplained(devices, snapshot)) {
            Self::Incomplete
        } else {
            Self::Complete
        }
    }
}

fn is_unexplained(devices: &ContainerDevices, snapshot: &Snapshot) -> bool {
    let resource = devices.resource_name.to_ascii_lowercase();
    if !RESOURCE_PREFIXES.iter().any(|prefix| resource.starts_with(prefix)) {
        return false;
    }
    let is_ours = snapshot.is_ours(&devices.resource_name);
    devices.device_ids.iter().any(|id| !is_ours || !names_chip(&KubeletId(id.clone()), snapshot))
}

fn names_chip(id: &KubeletId, snapshot: &Snapshot) -> bool {
    // Only the agent that gave out a core knows which chip it is on.
    if id.is_core() {
        return snapshot.mode == Mode::Cores;
    }
    let is_named = |chip: &ChipView| {
        id.is_named_after(&chip.device.id)
            || chip.partitions.iter().any(|vnpu| id.is_named_after(&vnpu.partition.id))
    };
    snapshot.chips.iter().any(is_named)
        || ShareId::parse(id).is_some_and(|share| snapshot.chip(&share.chip).is_some())
}

/// A pod can also get a chip without kubelet, by naming it to the vendor's runtime. Its processes
/// are the first sign of that, and from then on the runtime is asked until the container ends.
pub fn needs_runtime(coverage: Coverage, reader: &NodeReader) -> bool {
    match coverage {
        Coverage::NotListedYet => false,
        Coverage::Incomplete => true,
        Coverage::Complete => has_unheld_work(reader) || !reader.shown().from_runtime.is_empty(),
    }
}

fn has_unheld_work(reader: &NodeReader) -> bool {
    let (snapshot, now) = (reader.current(), reader.clock.now().at);
    let readings = reader.readings.borrow();
    snapshot.chips.iter().filter(|chip| chip.holders.is_empty()).any(|chip| {
        let fresh = readings.fresh(&chip.device.id, &reader.timing, now);
        fresh.processes().is_some_and(|processes| !processes.is_empty())
    })
}
