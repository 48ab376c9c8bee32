//! The files of soft sharing: a directory with each pod's quota, and a file that all pods on one
//! chip share.
//!
//! They are `<root>/pods/<pod UID>/` and `<root>/<chip number>/<hardware id>`.
#![expect(clippy::disallowed_methods, reason = "the agent calls these on other threads")]

use std::convert::Infallible;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use npu_agent_api::Api;
use npu_agent_engine::NodeReader;
use npu_agent_mindcluster::soft_share::{QUOTA_DIRECTORY, QUOTA_FILE, Quota, SHARED_DIRECTORY};
use npu_agent_model::{Labels, LeasedDevice, Pods, Snapshot};
use npu_hal::DeviceId;
use npu_kubelet::device_plugin::Mount;
use thiserror::Error;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::warn;

const PODS_DIRECTORY: &str = "pods";

/// Why a pod's files cannot be written. The text follows the pod's name.
#[derive(Debug, Error)]
pub(crate) enum QuotaError {
    #[error("the hardware id of {0} is not known")]
    UnknownDie(DeviceId),
    #[error("its UID cannot name a folder")]
    UnsafeUid,
    #[error("cannot write its quota in {}: {error}", root.display())]
    Write { root: PathBuf, error: io::Error },
}

/// Returns what the container must mount.
pub(crate) fn write(
    root: &Path,
    uid: &str,
    quota: Quota,
    share: &LeasedDevice,
) -> Result<Vec<Mount>, QuotaError> {
    let device = &share.device;
    let die = device.identity.uuid.as_deref().filter(|die| is_safe_file_name(die));
    let die = die.ok_or_else(|| QuotaError::UnknownDie(device.id.clone()))?;
    if !is_safe_file_name(uid) {
        return Err(QuotaError::UnsafeUid);
    }
    // On a 950 the runtime goes by the logical id.
    let chip_number = device.access.runtime.as_ref().map_or(device.physical.0, |hook| hook.number);
    let pod_directory = root.join(PODS_DIRECTORY).join(uid);
    let chip_directory = root.join(chip_number.to_string());
    let shared_file = chip_directory.join(die);
    let write_files = || {
        // Any user in a container may need the files, so their modes are open. The parent
        // directories keep the host's users out.
        let mut private = DirBuilder::new();
        private.recursive(true).mode(0o700);
        private.create(&pod_directory)?;
        private.create(&chip_directory)?;
        fs::set_permissions(&pod_directory, Permissions::from_mode(0o755))?;

        let shared = File::options().create(true).append(true).open(&shared_file)?;
        shared.set_permissions(Permissions::from_mode(0o666))?;

        let mut file = File::create(pod_directory.join(QUOTA_FILE))?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.write_all(quota.file(chip_number, share.number.unwrap_or(0), die).as_bytes())?;
        file.sync_all()
    };
    write_files().map_err(|error| QuotaError::Write { root: root.to_owned(), error })?;
    let mount = |host_path: &Path, container_path, read_only| Mount {
        host_path: host_path.display().to_string(),
        container_path,
        read_only,
    };
    Ok(vec![
        mount(&shared_file, format!("{SHARED_DIRECTORY}/{die}"), false),
        mount(&pod_directory, QUOTA_DIRECTORY.to_owned(), true),
    ])
}

/// A valid label value has no slash, and is not `.` or `..`.
fn is_safe_file_name(name: &str) -> bool {
    !name.is_empty() && Labels::valid_value(name) == name
}

/// Empty if the directory cannot be read.
fn entries(directory: &Path) -> Vec<PathBuf> {
    match fs::read_dir(directory) {
        Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
        Err(_) => Vec::new(),
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Returns whether there was a quota file. The directory stays if it holds anything else.
fn remove_quota(pod_directory: &Path) -> io::Result<bool> {
    let removed = match fs::remove_file(pod_directory.join(QUOTA_FILE)) {
        Ok(()) => true,
        Err(error) if error.kind() == io::ErrorKind::NotFound => false,
        Err(error) => return Err(error),
    };
    let _ = fs::remove_dir(pod_directory);
    Ok(removed)
}

/// A missing lease is not enough, since all leases are missing after the state file is lost. The
/// API server must agree that the pod has ended.
fn has_ended(uid: &str, snapshot: &Snapshot, pods: Option<&Pods>) -> bool {
    !snapshot.leases.contains_key(uid)
        && pods.is_some_and(|pods| pods.values().all(|pod| pod.uid != uid || pod.finished))
}

/// Removes each pod's directory once the pod has ended.
pub(crate) async fn sweep(root: PathBuf, api: Api, reader: NodeReader) -> Infallible {
    let interval = reader.timing.intervals().quota_files_sweep;
    let mut snapshots = reader.snapshot.clone();
    loop {
        // A directory is created only after its lease is published. So a snapshot that is taken
        // after this listing has the lease of every directory that is still in use.
        let parent = root.join(PODS_DIRECTORY);
        let mut directories = spawn_blocking(move || entries(&parent)).await.unwrap_or_default();
        let snapshot = snapshots.borrow_and_update().clone();
        let pods = api.pods();
        directories.retain(|directory| has_ended(&file_name(directory), &snapshot, pods.as_ref()));
        for directory in directories {
            if let Ok(Err(error)) = spawn_blocking(move || remove_quota(&directory)).await {
                warn!(%error, "cannot remove an ended pod's quota file");
            }
        }
        if let Ok(Err(_engine_stopped)) = timeout(interval, snapshots.changed()).await {
            return std::future::pending().await;
        }
    }
}

/// Removes the files of every pod and chip, and returns their paths.
pub fn remove_all(root: &Path) -> io::Result<Vec<PathBuf>> {
    let mut removed = Vec::new();
    let pods_directory = root.join(PODS_DIRECTORY);
    for directory in entries(&pods_directory) {
        if remove_quota(&directory)? {
            removed.push(directory.join(QUOTA_FILE));
        }
    }
    // A directory that holds anything else stays.
    let _ = fs::remove_dir(pods_directory);
    for directory in entries(root) {
        if file_name(&directory).parse::<u32>().is_err() {
            continue;
        }
        for file in entries(&directory) {
            if is_die_id(&file_name(&file)) {
                fs::remove_file(&file)?;
                removed.push(file);
            }
        }
        let _ = fs::remove_dir(directory);
    }
    Ok(removed)
}

/// Groups of eight hexadecimal digits, joined by dashes.
fn is_die_id(name: &str) -> bool {
    let is_group = |group: &str| group.len() == 8 && u32::from_str_radix(group, 16).is_ok();
    name.contains('-') && name.split('-').all(is_group)
}
