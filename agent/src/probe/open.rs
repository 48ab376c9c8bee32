//! Choosing and opening a backend.

use std::ffi::OsString;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use npu_hal::ascend::{self, Ascend};
use npu_hal::pci::Pci;
use npu_hal::{Backend, Host};

use super::Assignment;
use crate::config::BackendChoice;
use crate::core::BackendKind;

pub const CAP_SYS_ADMIN: u64 = 1 << 21;

/// The probe's `LD_LIBRARY_PATH`. It is worked out for each one, since a driver may be installed late.
pub fn library_path(assignment: &Assignment) -> Result<OsString> {
    let named = assignment.driver_library.as_deref().and_then(|file| file.parent());
    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let own = match assignment.driver {
        BackendKind::Ascend => (named.map(Into::into).into_iter())
            .chain(ascend::library_folders(&Host::new(&assignment.host_root)))
            .collect(),
        _ => Vec::new(),
    };
    let folders = own.into_iter().chain(env::split_paths(&inherited));
    // An empty entry would mean the working directory.
    Ok(env::join_paths(folders.filter(|folder| !folder.as_os_str().is_empty()))?)
}

pub fn backend(assignment: &Assignment) -> Result<Box<dyn Backend>> {
    let (host, options) = (Host::new(&assignment.host_root), assignment.wanted.options());
    match (assignment.driver, assignment.backend) {
        (BackendKind::Pci, _) => Ok(Box::new(Pci::open(host, assignment.rules.clone())?)),
        (BackendKind::Ascend, BackendChoice::Mock) => {
            npu_hal_mock::open_backend(&assignment.mock_dir, options)
        }
        (BackendKind::Ascend, _) => {
            ensure!(
                assignment.allow_unprivileged || capabilities()? & CAP_SYS_ADMIN != 0,
                "the driver is not opened without CAP_SYS_ADMIN, because in an ordinary container \
                 that claims the chips and locks workloads out; run privileged, or outside a \
                 container set allow-unprivileged"
            );
            Ok(Box::new(Ascend::open(host, assignment.driver_library.as_deref())?.with(options)))
        }
        (other, _) => bail!("the agent cannot open the {} backend", other.name()),
    }
}

/// This process's effective set, one bit for each.
pub fn capabilities() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status").context("cannot read capabilities")?;
    let held = status.lines().find_map(|line| line.strip_prefix("CapEff:")).unwrap_or("0");
    Ok(u64::from_str_radix(held.trim(), 16)?)
}
