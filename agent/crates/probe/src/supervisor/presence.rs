//! Whether a host has anything for a driver to serve.

use npu_agent_model::BackendKind;
use npu_hal::Host;
use npu_hal::ascend::Ascend;
use npu_hal::pci::Pci;

use crate::config::{BackendChoice, DriverConfig};

/// Whether the host clearly has nothing for the driver. This is false if the host's root is not
/// mounted, or if the settings name the Ascend driver, so that those cases are shown as failures.
/// It reads the host's files, and so may block.
pub fn is_absent(driver: BackendKind, config: &DriverConfig) -> bool {
    if !config.host_root.is_dir() {
        return false;
    }
    let host = Host::new(&config.host_root);
    match driver {
        BackendKind::Ascend => {
            config.backend == BackendChoice::Auto
                && config.driver_library.is_none()
                && !Ascend::is_present(&host)
        }
        BackendKind::Pci => !Pci::is_present(&host, &config.pci),
        _ => false,
    }
}

/// It reads the host's files, and so may block.
pub fn has_ascend_devices(config: &DriverConfig) -> bool {
    Ascend::has_devices(&Host::new(&config.host_root))
}
