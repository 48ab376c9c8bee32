//! What the agent leaves in the host's folders.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::is_kind;
use npu_agent_cluster::job_files;
use crate::config::Settings;
use crate::kubelet::quota_files;
use npu_agent_engine::store::{Leftovers, STATE};
use crate::{dra, socket_name};

/// The entries of a folder, which need not exist, whose names are `wanted`.
fn entries(folder: &Path, wanted: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>> {
    let all = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        listed => listed.and_then(Iterator::collect::<Result<Vec<_>, _>>),
    };
    let all = all.with_context(|| format!("cannot read {}", folder.display()))?;
    let chosen = all.iter().filter(|entry| entry.file_name().to_str().is_some_and(&wanted));
    Ok(chosen.map(fs::DirEntry::path).collect())
}

fn is_plugin_socket(name: &str, settings: &Settings) -> bool {
    socket_name::stem_of(name).is_some_and(|stem| {
        is_kind(stem)
            || settings.pci.iter().any(|rule| socket_name::stem_for(&rule.resource) == stem)
    })
}

/// The sockets that killed agents left. One that answers is an error.
pub fn dead_sockets(settings: &Settings) -> Result<Vec<PathBuf>> {
    let is_vendors = |name: &str| {
        name.strip_suffix(".sock").is_some_and(is_kind) && !is_plugin_socket(name, settings)
    };
    let vendors = entries(&settings.device_plugin_dir, is_vendors)?;
    if let Some(live) = vendors.iter().find(|path| UnixStream::connect(path).is_ok()) {
        bail!("another plugin serves the chips, and needs these files: {}", live.display());
    }
    let mut sockets = entries(&settings.device_plugin_dir, |it| is_plugin_socket(it, settings))?;
    if settings.dra {
        sockets.extend(entries(&dra::folder(settings), dra::is_our_socket)?);
    }
    sockets.push(settings.admin_socket.clone());
    sockets.push(settings.drop_in_socket());
    sockets.dedup();
    sockets.retain(|path| path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket()));
    if let Some(live) = sockets.iter().find(|path| UnixStream::connect(path).is_ok()) {
        bail!("an agent is running: {} answers; stop it first", live.display());
    }
    Ok(sockets)
}

/// Without its record, a vNPU that we made would pass for an administrator's, and stay for good.
pub fn has_no_vnpus(state_dir: &Path) -> Result<()> {
    let file = state_dir.join(STATE);
    let bytes = match fs::read(&file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        read => read.with_context(|| format!("cannot read {}", file.display()))?,
    };
    // No agent could use a damaged file either.
    let state: Value = serde_json::from_slice(&bytes).unwrap_or_default();
    let made = state["memory"]["books"]["made"].as_array().into_iter().flatten();
    let name = |it: &Value| format!("{} on {}", it["number"], it["chip"].as_str().unwrap_or("?"));
    let made: Vec<_> = made.map(name).collect();
    ensure!(
        made.is_empty(),
        "vNPUs that the agent made may still exist: {}; run it with dynamic-vnpu until it has destroyed them",
        made.join(", ")
    );
    Ok(())
}

pub fn remove(
    settings: &Settings,
    sockets: Vec<PathBuf>,
    state: Vec<(PathBuf, Leftovers)>,
    removed: &mut Vec<String>,
) -> Result<()> {
    for parent in job_files::parents(&settings.job_files_root) {
        for folder in entries(&parent, |_| true)? {
            if job_files::remove(&folder) {
                removed.push(format!("the job files in {}", folder.display()));
            }
        }
    }
    if let Some(root) = &settings.soft_share_dir {
        let files = quota_files::remove_all(root);
        let files = files.with_context(|| format!("cannot empty {}", root.display()))?;
        removed.extend(files.iter().map(|file| file.display().to_string()));
    }
    let specs = entries(&settings.cdi_dir, |name| name.starts_with("npu-agent"))?;
    let mut stored = Vec::new();
    for (folder, _) in &state {
        stored.extend(entries(folder, Leftovers::includes)?);
    }
    for file in [sockets, specs, stored].concat() {
        fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))?;
        removed.push(file.display().to_string());
    }
    // One stays if it is a mount point, or holds somebody else's files.
    state.iter().for_each(|(folder, _)| drop(fs::remove_dir(folder)));
    Ok(())
}
