//! The files of soft sharing: a folder for each pod's quota, and a file that a chip's pods share.

use std::convert::Infallible;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use npu_kubelet::device_plugin::Mount;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::warn;

use npu_agent_api::Api;
use crate::config::Labels;
use npu_agent_model::LeasedDevice;
use npu_agent_mindcluster::soft_share::{QUOTA_FILE, QUOTA_FOLDER, Quota, SHARED_FOLDER};
use npu_agent_model::Pods;
use npu_agent_engine::NodeReader;

const PODS: &str = "pods";
const POLLS_PER_SWEEP: u32 = 5;

/// Returns what the container must mount.
pub fn write(root: &Path, uid: &str, quota: Quota, given: &LeasedDevice) -> Result<Vec<Mount>, String> {
    let device = &given.device;
    let plain = |name: &&str| !name.is_empty() && Labels::valid_value(name) == *name;
    let die = device.identity.uuid.as_deref().filter(plain);
    let die = die.ok_or_else(|| format!("the die id of {} is not known", device.id))?;
    let uid = Some(uid).filter(plain).ok_or("its UID cannot name a folder")?;
    // On a 950 the runtime goes by the logical id.
    let chip = device.access.runtime.as_ref().map_or(device.physical.0, |hook| hook.number);
    let (own, chip_folder) = (root.join(PODS).join(uid), root.join(chip.to_string()));
    let shared = chip_folder.join(die);
    let write = || {
        // Any user of a container may need them, so the folders above keep the host's users out.
        let mut folders = DirBuilder::new();
        folders.recursive(true).mode(0o700);
        [&own, &chip_folder].into_iter().try_for_each(|it| folders.create(it))?;
        fs::set_permissions(&own, Permissions::from_mode(0o755))?;
        let file = File::options().create(true).append(true).open(&shared)?;
        file.set_permissions(Permissions::from_mode(0o666))?;
        let mut file = File::create(own.join(QUOTA_FILE))?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.write_all(quota.file(chip, given.number.unwrap_or(0), die).as_bytes())?;
        file.sync_all()
    };
    write().map_err(|error| format!("cannot write its quota in {}: {error}", root.display()))?;
    let mount = |host: &Path, container_path, read_only| Mount {
        host_path: host.display().to_string(),
        container_path,
        read_only,
    };
    Ok(vec![
        mount(&shared, format!("{SHARED_FOLDER}/{die}"), false),
        mount(&own, QUOTA_FOLDER.to_owned(), true),
    ])
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// Says whether there was a quota. The folder stays if it holds anything else.
fn remove_quota(folder: &Path) -> io::Result<bool> {
    let removed = match fs::remove_file(folder.join(QUOTA_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => false,
        removed => removed.map(|()| true)?,
    };
    let _ = fs::remove_dir(folder);
    Ok(removed)
}

/// Removes each pod's folder once its lease is over. A lost state file has no leases, so the API
/// server must agree that the pod is.
pub async fn sweep(root: PathBuf, api: Api, reader: NodeReader) -> Infallible {
    let mut snapshots = reader.snapshot.clone();
    loop {
        // Listed first, since a folder is made only after its lease is published.
        let parent = root.join(PODS);
        let mut folders = spawn_blocking(move || entries(&parent)).await.unwrap_or_default();
        let (snapshot, pods) = (snapshots.borrow_and_update().clone(), api.pods());
        folders.retain(|folder| {
            let uid = folder.file_name().unwrap_or_default().to_string_lossy();
            let over = |pods: &Pods| pods.values().all(|pod| pod.uid != uid || pod.finished);
            !snapshot.leases.contains_key(&*uid) && pods.as_ref().is_some_and(over)
        });
        for folder in folders {
            if let Ok(Err(error)) = spawn_blocking(move || remove_quota(&folder)).await {
                warn!(%error, "cannot remove an ended pod's quota file");
            }
        }
        let pause = reader.timing.poll_interval * POLLS_PER_SWEEP;
        if let Ok(Err(_)) = timeout(pause, snapshots.changed()).await {
            return std::future::pending().await;
        }
    }
}

/// Removes the files of every pod and chip, and names them.
pub fn remove_all(root: &Path) -> io::Result<Vec<PathBuf>> {
    let mut removed = Vec::new();
    for folder in entries(&root.join(PODS)) {
        removed.extend(remove_quota(&folder)?.then(|| folder.join(QUOTA_FILE)));
    }
    let _ = fs::remove_dir(root.join(PODS));
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let is_die = |path: &PathBuf| {
        let hexadecimal = |word: &str| word.len() == 8 && u32::from_str_radix(word, 16).is_ok();
        name(path).contains('-') && name(path).split('-').all(hexadecimal)
    };
    for folder in entries(root).into_iter().filter(|it| name(it).parse::<u32>().is_ok()) {
        for file in entries(&folder).into_iter().filter(is_die) {
            fs::remove_file(&file)?;
            removed.push(file);
        }
        let _ = fs::remove_dir(folder);
    }
    Ok(removed)
}
