//! A probe's `LD_LIBRARY_PATH`.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use npu_agent_model::BackendKind;
use npu_hal::{Host, ascend};
use tracing::warn;

use super::umdk_links;
use crate::protocol::ProbeConfig;

/// The path is computed for each new probe, since a driver may be installed after the agent starts.
/// This reads the host's files, and so may block.
pub fn library_path(config: &ProbeConfig) -> Result<OsString> {
    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let mut directories = match config.driver {
        BackendKind::Ascend => ascend_directories(config),
        _ => Vec::new(),
    };
    directories.extend(env::split_paths(&inherited));
    // An empty entry would mean the working directory.
    directories.retain(|directory| !directory.as_os_str().is_empty());
    Ok(env::join_paths(directories)?)
}

fn ascend_directories(config: &ProbeConfig) -> Vec<PathBuf> {
    let mut directories = Vec::new();
    // A directory with another system's libc is left out, since the probe cannot run on that libc.
    if let Some(library) = &config.driver_library
        && let Some(directory) = library.parent()
        && !directory.join("libc.so.6").exists()
    {
        directories.push(directory.to_owned());
    }
    directories.extend(ascend::library_folders(&Host::new(&config.host_root)));
    match umdk_links::refresh(&config.host_root) {
        Ok(links) => directories.extend(links),
        // The driver may not need UMDK's libraries, or the image may have its own.
        Err(error) => warn!("{error:#}"),
    }
    directories
}
