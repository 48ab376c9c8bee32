//! Which of a node's devices MindCluster knows.

use npu_agent_model::{BackendCapabilities, BackendKind, Snapshot};
use npu_hal::Device;

fn covers_driver(driver: BackendKind) -> bool {
    BackendCapabilities::of(driver).in_mindcluster
}

/// Whether MindCluster knows this kind of device.
pub fn covers(device: &Device) -> bool {
    covers_driver(device.backend)
}

/// The snapshot without the devices and drivers that MindCluster does not know. The rest of this
/// crate expects snapshots that have been through this.
pub fn view(snapshot: &Snapshot) -> Snapshot {
    let mut view = snapshot.clone();
    view.chips.retain(|chip| covers(&chip.device));
    view.drivers.retain(|driver, _| covers_driver(*driver));
    view.awaited.clear();
    if view.primary.is_some_and(|driver| !covers_driver(driver)) {
        view.primary = None;
        view.driver_version = None;
        view.complete = false;
    }
    view
}
