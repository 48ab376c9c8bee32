//! Choosing and opening a backend.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, bail};
use npu_hal::ascend::{self, Ascend};
use npu_hal::pci::Pci;
use npu_hal::{Backend, Host};
use tracing::warn;

use super::privileges::Privileges;
use super::{ProbeConfig, umdk_links};
use crate::config::BackendChoice;
use npu_agent_model::BackendKind;

/// The probe's `LD_LIBRARY_PATH`. It is worked out for each one, since a driver may be installed late.
pub fn library_path(assignment: &ProbeConfig) -> Result<OsString> {
    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let own = match assignment.driver {
        BackendKind::Ascend => ascend_folders(assignment),
        _ => Vec::new(),
    };
    let folders = own.into_iter().chain(env::split_paths(&inherited));
    // An empty entry would mean the working directory.
    Ok(env::join_paths(folders.filter(|folder| !folder.as_os_str().is_empty()))?)
}

fn ascend_folders(assignment: &ProbeConfig) -> Vec<PathBuf> {
    let named = assignment.driver_library.as_deref().and_then(|file| file.parent());
    // The probe cannot run on another system's libc.
    let named = named.filter(|folder| !folder.join("libc.so.6").exists());
    let mut folders = Vec::from_iter(named.map(PathBuf::from));
    folders.extend(ascend::library_folders(&Host::new(&assignment.host_root)));
    match umdk_links::refresh(&assignment.host_root) {
        Ok(links) => folders.extend(links),
        // The driver may not need them, or the image may have its own.
        Err(error) => warn!("{error:#}"),
    }
    folders
}

pub fn backend(assignment: &ProbeConfig) -> Result<Box<dyn Backend>> {
    let (host, options) = (Host::new(&assignment.host_root), assignment.wanted.options());
    match (assignment.driver, assignment.backend) {
        (BackendKind::Pci, _) => Ok(Box::new(Pci::open(host, assignment.rules.clone())?)),
        (BackendKind::Ascend, BackendChoice::Mock) => {
            npu_hal_mock::open_backend(&assignment.mock_dir, options)
        }
        (BackendKind::Ascend, _) => {
            if !assignment.allow_unprivileged
                && let Some(shortfall) = Privileges::of_this_process()?.shortfall()
            {
                bail!(
                    "the driver is not opened, because the agent runs {shortfall}. In a container \
                     that lacks CAP_SYS_ADMIN or any other privilege, opening it claims the chips \
                     and locks workloads out; run privileged, or outside a container set \
                     allow-unprivileged"
                );
            }
            Ok(Box::new(Ascend::open(host, assignment.driver_library.as_deref())?.with(options)))
        }
        (other, _) => bail!("the agent cannot open the {} backend", other.name()),
    }
}
