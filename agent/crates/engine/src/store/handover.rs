//! How `run` inherits the state that a drop-in left.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;

use tracing::{info, warn};

use super::busy::StoreBusy;
use super::directory::STATE;

/// Moves the state that a drop-in left in `from` into `to`. Returns a lock on `from`, which keeps a
/// drop-in from running beside this agent.
pub fn inherit(from: &Path, to: &Path) -> Result<Option<File>, StoreBusy> {
    if from.canonicalize().ok() == to.canonicalize().ok() {
        return Ok(None);
    }
    let Ok(theirs) = File::open(from) else { return Ok(None) };
    lock(&theirs, from)?;
    if from.join(STATE).exists() {
        let ours = fs::create_dir_all(to).and_then(|()| File::open(to));
        if let Ok(ours) = &ours {
            lock(ours, to)?;
        }
        match ours.and_then(|ours| move_state(from, to, &ours)) {
            Ok(()) => info!(from = %from.display(), "took over the drop-in's state"),
            Err(error) => warn!(%error, "cannot take over the drop-in's separations and cordons"),
        }
    }
    Ok(Some(theirs))
}

/// A file system that has no locks is not an error.
fn lock(handle: &File, directory: &Path) -> Result<(), StoreBusy> {
    match handle.try_lock() {
        Err(TryLockError::WouldBlock) => {
            Err(StoreBusy { directory: directory.to_owned(), holder: "another agent".to_owned() })
        }
        _ => Ok(()),
    }
}

fn move_state(from: &Path, to: &Path, to_handle: &File) -> io::Result<()> {
    // The agent's own state is newer if an earlier move failed and the agent kept running.
    let saved = |directory: &Path| directory.join(STATE).metadata()?.modified();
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
