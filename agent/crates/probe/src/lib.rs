//! The driver's own process, and its supervision.
//!
//! The driver can hang or crash, builds its chip table once, cannot be unloaded, and needs
//! `LD_LIBRARY_PATH` from the start. So the agent runs itself again as a probe, which alone holds a
//! backend and sends observations, one JSON value a line, over a socket of its own.

mod alarms;
mod bmc;
mod child;
mod controller_lane;
mod drivers;
mod events_lane;
mod fabric;
mod gate;
mod health_lane;
mod host_addresses;
mod host_links;
mod lanes;
mod links_lane;
mod open;
mod open_probes;
mod orders;
mod pace;
mod partitions_lane;
pub mod privileges;
mod problems;
mod process;
mod process_group;
mod processes_lane;
mod readings_lane;
mod reporter;
mod reset;
mod stopwatch;
mod supervisor;
pub mod survey;
mod switches;
mod umdk_links;
mod wanted;

use std::path::PathBuf;

pub use bmc::watch_host;
pub use child::serve;
pub use drivers::supervise;
pub use fabric::watch_fabric;
use serde::{Deserialize, Serialize};
pub use wanted::RequestedModes;

use crate::config::{BackendChoice, Settings};
use npu_agent_model::{BackendKind, Source, Timing};

/// The first line that a probe reads. Each later one is an order.
#[derive(Clone, Serialize, Deserialize)]
struct ProbeConfig {
    driver: BackendKind,
    rules: Vec<npu_hal::pci::Rule>,
    backend: BackendChoice,
    host_root: PathBuf,
    driver_library: Option<PathBuf>,
    allow_unprivileged: bool,
    mock_dir: PathBuf,
    timing: Timing,
    /// Report each chip that has finished booting.
    check_boot: bool,
    wanted: RequestedModes,
    /// Read this source of alarms, and not the chips.
    alarms: Option<Source>,
    ipmi_device: PathBuf,
}

impl ProbeConfig {
    fn for_driver(driver: BackendKind, settings: &Settings, check_boot: bool) -> Self {
        Self { driver, wanted: RequestedModes::of(driver, settings), ..Self::new(settings, check_boot) }
    }

    fn new(settings: &Settings, check_boot: bool) -> Self {
        Self {
            driver: BackendKind::default(),
            rules: settings.pci.clone(),
            backend: settings.backend,
            host_root: settings.host_root.clone(),
            driver_library: settings.driver_library.clone(),
            allow_unprivileged: settings.allow_unprivileged,
            mock_dir: settings.mock_dir.clone(),
            timing: settings.timing(),
            check_boot,
            wanted: RequestedModes::of(BackendKind::default(), settings),
            alarms: None,
            ipmi_device: settings.ipmi_device.clone(),
        }
    }

    fn for_alarms(settings: &Settings, source: Source) -> Self {
        Self { alarms: Some(source), ..Self::new(settings, false) }
    }
}
