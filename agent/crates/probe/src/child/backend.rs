//! Choosing and opening a backend.

use anyhow::{Result, bail};
use npu_agent_model::BackendKind;
use npu_hal::ascend::Ascend;
use npu_hal::pci::Pci;
use npu_hal::{Backend, Host};

use crate::config::BackendChoice;
use crate::privileges::Privileges;
use crate::protocol::ProbeConfig;

pub fn open(config: &ProbeConfig) -> Result<Box<dyn Backend>> {
    let host = Host::new(&config.host_root);
    let options = config.modes.options();
    match (config.driver, config.backend) {
        (BackendKind::Pci, _) => Ok(Box::new(Pci::open(host, config.pci_rules.clone())?)),
        (BackendKind::Ascend, BackendChoice::Mock) => {
            npu_hal_mock::open_backend(&config.mock_dir, options)
        }
        (BackendKind::Ascend, _) => {
            if !config.allow_unprivileged
                && let Some(shortfall) = Privileges::of_this_process()?.shortfall()
            {
                bail!(
                    "the driver is not opened, because the agent runs {shortfall}. In a container \
                     that lacks CAP_SYS_ADMIN or any other privilege, opening it claims the chips \
                     and locks workloads out; run privileged, or outside a container set \
                     allow-unprivileged"
                );
            }
            Ok(Box::new(Ascend::open(host, config.driver_library.as_deref())?.with(options)))
        }
        (other, _) => bail!("the agent cannot open the {} backend", other.name()),
    }
}
