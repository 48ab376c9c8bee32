//! What the agent leaves in the host's directories.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use npu_agent_cluster::job_files;
use npu_agent_engine::store::Leftovers;
use npu_agent_plugin::{dra, quota_files, socket_name};

use super::resources::is_ascend_kind;
use crate::config::Settings;

/// The entries whose names are `wanted`. A directory that does not exist has none.
fn entries(directory: &Path, wanted: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>> {
    let all = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        listed => listed.and_then(Iterator::collect::<Result<Vec<_>, _>>),
    };
    let all = all.with_context(|| format!("cannot read {}", directory.display()))?;
    let chosen = all.iter().filter(|entry| entry.file_name().to_str().is_some_and(&wanted));
    Ok(chosen.map(fs::DirEntry::path).collect())
}

fn is_plugin_socket(name: &str, settings: &Settings) -> bool {
    socket_name::stem_of(name).is_some_and(|stem| {
        is_ascend_kind(stem)
            || settings.pci.iter().any(|rule| socket_name::stem_for(&rule.resource) == stem)
    })
}

/// The sockets that killed agents left. It is an error if one of ours or the vendor's answers.
pub fn dead_sockets(settings: &Settings) -> Result<Vec<PathBuf>> {
    let is_vendors = |name: &str| {
        name.strip_suffix(".sock").is_some_and(is_ascend_kind) && !is_plugin_socket(name, settings)
    };
    let vendors = entries(&settings.device_plugin_dir, is_vendors)?;
    if let Some(live) = vendors.iter().find(|path| UnixStream::connect(path).is_ok()) {
        bail!("another plugin serves the chips, and needs these files: {}", live.display());
    }
    let mut sockets =
        entries(&settings.device_plugin_dir, |name| is_plugin_socket(name, settings))?;
    if settings.dra {
        sockets
            .extend(entries(&dra::registry_directory(&settings.kubelet_root), dra::is_our_socket)?);
    }
    sockets.push(settings.admin_socket.clone());
    sockets.push(settings.drop_in_socket());
    sockets.dedup();
    sockets.retain(|path| path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()));
    if let Some(live) = sockets.iter().find(|path| UnixStream::connect(path).is_ok()) {
        bail!("an agent is running: {} answers; stop it first", live.display());
    }
    Ok(sockets)
}

/// A state directory, locked so that no agent can start while it is being emptied.
pub struct StateDirectory {
    path: PathBuf,
    leftovers: Leftovers,
}

/// Locks those that exist: the agent's own, and that of drop-in mode.
pub fn lock_state_directories(settings: &Settings) -> Result<Vec<StateDirectory>> {
    let mut directories = Vec::new();
    for path in BTreeSet::from([settings.state_dir.clone(), settings.drop_in_dir()]) {
        if let Some(leftovers) = Leftovers::claim(&path)? {
            directories.push(StateDirectory { path, leftovers });
        }
    }
    Ok(directories)
}

impl StateDirectory {
    /// The state is the only record of which vNPUs the agent created. Without it they would look
    /// like an administrator's, and would never be destroyed.
    pub fn ensure_no_vnpus(&self) -> Result<()> {
        let state = self.leftovers.state()?;
        let vnpus = state.allocation.vnpus.iter();
        let names: Vec<_> = vnpus.map(|vnpu| format!("{} on {}", vnpu.number, vnpu.chip)).collect();
        ensure!(
            names.is_empty(),
            "vNPUs that the agent made may still exist: {}; run it with dynamic-vnpu until it has destroyed them",
            names.join(", ")
        );
        Ok(())
    }
}

pub fn remove(
    settings: &Settings,
    sockets: Vec<PathBuf>,
    state_directories: Vec<StateDirectory>,
    removed: &mut Vec<String>,
) -> Result<()> {
    for parent in job_files::parents(&settings.job_files_root) {
        for directory in entries(&parent, |_| true)? {
            if job_files::remove(&directory) {
                removed.push(format!("the job files in {}", directory.display()));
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
    for directory in &state_directories {
        stored.extend(entries(&directory.path, Leftovers::includes)?);
    }
    for file in [sockets, specs, stored].concat() {
        fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))?;
        removed.push(file.display().to_string());
    }
    for directory in &state_directories {
        let history = npu_agent_history::remove_all(&directory.path).with_context(|| {
            format!("cannot remove the history in {}", directory.path.display())
        })?;
        if !history.is_empty() {
            removed.push(format!("the chips' history in {}", directory.path.display()));
        }
        // This fails, and the directory stays, if it is a mount point or holds other files.
        let _ = fs::remove_dir(&directory.path);
    }
    Ok(())
}
