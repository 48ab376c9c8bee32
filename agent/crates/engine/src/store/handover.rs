//! How `run` inherits the state that a drop-in left.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;

use tracing::{info, warn};

use super::folder::STATE;
use crate::config::{BackendChoice, Settings};

/// Moves the state that a drop-in left into `state-dir`, and gives the lock that keeps a drop-in
/// from running beside us. The error says what to wait for.
pub fn inherit(settings: &Settings) -> Result<Option<File>, String> {
    let (from, to) = (settings.drop_in_dir(), &settings.state_dir);
    let real = settings.registers() && settings.backend != BackendChoice::Mock;
    if !real || from.canonicalize().ok() == to.canonicalize().ok() {
        return Ok(None);
    }
    let Ok(theirs) = File::open(&from) else { return Ok(None) };
    let lock = |folder: &File, path: &Path| match folder.try_lock() {
        Err(TryLockError::WouldBlock) => {
            Err(format!("waiting for {}, which another agent holds", path.display()))
        }
        _ => Ok(()),
    };
    lock(&theirs, &from)?;
    if from.join(STATE).exists() {
        let ours = fs::create_dir_all(to).and_then(|()| File::open(to));
        ours.iter().try_for_each(|ours| lock(ours, to))?;
        match ours.and_then(|ours| move_state(&from, to, &ours)) {
            Ok(()) => info!(from = %from.display(), "took over the drop-in's state"),
            Err(error) => warn!(%error, "cannot take over the drop-in's separations and cordons"),
        }
    }
    Ok(Some(theirs))
}

fn move_state(from: &Path, to: &Path, to_handle: &File) -> io::Result<()> {
    // Ours is the later one if an earlier move failed and we ran on.
    let saved = |folder: &Path| folder.join(STATE).metadata()?.modified();
    if saved(to).ok() > Some(saved(from)?) {
        return fs::rename(from.join(STATE), from.join("state.json.superseded"));
    }
    let staged = to.join("state.json.inherited");
    fs::copy(from.join(STATE), &staged)?;
    File::open(&staged)?.sync_all()?;
    if to.join(STATE).exists() {
        fs::rename(to.join(STATE), to.join("state.json.before-drop-in"))?;
    }
    fs::rename(staged, to.join(STATE))?;
    to_handle.sync_all()?;
    fs::remove_file(from.join(STATE))
}
