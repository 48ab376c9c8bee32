//! What the agent and a probe send each other over their socket, one JSON value on each line.
//!
//! The agent sends a [`ProbeConfig`], and then any number of [`DriverCommand`]s. The probe sends
//! [`Report`]s. Both ends are the same binary, so the format needs no version.

use std::collections::BTreeSet;
use std::path::PathBuf;

use npu_agent_model::{
    BackendKind, Observation, PartitionCommand, Program, Rates, ResetCommand, Source, Timing,
    Uptime,
};
use npu_hal::ascend::switches::Switches;
use npu_hal::{Device, DeviceId, Error, ErrorKind, Host};
use serde::{Deserialize, Serialize};

use crate::config::{BackendChoice, DriverConfig};
use crate::requested_modes::RequestedModes;

/// The first line that a probe reads.
#[derive(Clone, Serialize, Deserialize)]
pub struct ProbeConfig {
    pub driver: BackendKind,
    pub pci_rules: Vec<npu_hal::pci::Rule>,
    pub backend: BackendChoice,
    pub host_root: PathBuf,
    /// The vendor's pods have only a copy of `/dev`, which is made at their start.
    pub sees_new_device_nodes: bool,
    pub driver_library: Option<PathBuf>,
    pub allow_unprivileged: bool,
    pub mock_dir: PathBuf,
    pub timing: Timing,
    /// Report each chip that has finished booting.
    pub check_boot: bool,
    pub modes: RequestedModes,
    /// Read this source of alarms, and not the chips.
    pub alarms: Option<Source>,
    pub ipmi_device: PathBuf,
}

impl ProbeConfig {
    pub fn for_driver(driver: BackendKind, config: &DriverConfig, check_boot: bool) -> Self {
        Self {
            driver,
            pci_rules: config.pci.clone(),
            backend: config.backend,
            host_root: config.host_root.clone(),
            sees_new_device_nodes: config.program == Program::Agent,
            driver_library: config.driver_library.clone(),
            allow_unprivileged: config.allow_unprivileged,
            mock_dir: config.mock_dir.clone(),
            timing: config.timing,
            check_boot,
            modes: RequestedModes::of(driver, config),
            alarms: None,
            ipmi_device: config.ipmi_device.clone(),
        }
    }

    pub fn for_alarms(source: Source, config: &DriverConfig) -> Self {
        Self { alarms: Some(source), ..Self::for_driver(BackendKind::default(), config, false) }
    }

    /// The library that reads the switches, if the host has it now.
    pub fn locate_switch_library(&self) -> Option<PathBuf> {
        Switches::locate(&Host::new(&self.host_root), self.driver_library.as_deref())
    }

    /// The BMC's device, if the host has it now.
    pub fn locate_ipmi_device(&self) -> Option<PathBuf> {
        Host::new(&self.host_root).locate(&self.ipmi_device)
    }
}

/// An observation, with the time at which its poll began if it is a chip's health.
pub type Report<O = Observation> = (O, Option<Uptime>);

#[derive(Serialize, Deserialize)]
pub enum DriverCommand {
    /// Start the workers for readings and partitions. Until this command, a probe only describes
    /// its chips and reports their health.
    TakeOver,
    /// Stop calling the driver for every other chip, because a newer probe serves those.
    ServeOnly(BTreeSet<DeviceId>),
    Reset(ResetCommand),
    Rescan(Vec<Device>),
    Partition(PartitionCommand),
    /// The choice of metrics has changed.
    SetRates(Box<Rates>),
}

/// The answer to a partition command whose outcome is not known. It also marks the chip's list of
/// partitions as unknown.
pub fn unknown_outcome(command: PartitionCommand, why: &str) -> [Observation; 2] {
    let error = Error::new(ErrorKind::Failed, "partition order", why);
    [
        Observation::Partitions(command.chip().clone(), Err(error.clone())),
        Observation::PartitionDone(command, Err(error)),
    ]
}
