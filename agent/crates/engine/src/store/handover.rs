//! How `run` inherits the state that a drop-in left.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;
use std::time::SystemTime;

use tracing::{info, warn};

use super::busy::StoreBusy;
use super::directory::{SPARE, STATE};

/// Moves the state that a drop-in left in `from` into `to`. Returns a lock on `from`, which keeps a
/// drop-in from running beside this agent.
pub fn inherit(from: &Path, to: &Path) -> Result<Option<File>, StoreBusy> {
    if from.canonicalize().ok() == to.canonicalize().ok() {
        return Ok(None);
    }
    let Ok(theirs) = File::open(from) else { return Ok(None) };
    lock(&theirs, from)?;
    if last_written(from).is_some() {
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

/// `None` if the directory has neither copy of the state.
fn last_written(directory: &Path) -> Option<SystemTime> {
    let modified = |name| directory.join(name).metadata()?.modified();
    modified(STATE).or_else(|_| modified(SPARE)).ok()
}

fn unless_missing(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// A state and its spare move together. A spare that stayed behind would be taken for the copy of a
/// deleted state file, and bring back cordons that have since been lifted.
fn move_state(from: &Path, to: &Path, to_handle: &File) -> io::Result<()> {
    // The agent's own state is newer if an earlier move failed and the agent kept running.
    if last_written(to) > last_written(from) {
        unless_missing(fs::remove_file(from.join(SPARE)))?;
        return unless_missing(fs::rename(from.join(STATE), from.join("state.json.superseded")));
    }
    let mut staged = Vec::new();
    for name in [STATE, SPARE].into_iter().filter(|name| from.join(name).is_file()) {
        let copy = to.join(format!("{name}.inherited"));
        fs::copy(from.join(name), &copy)?;
        File::open(&copy)?.sync_all()?;
        staged.push((copy, to.join(name)));
    }
    unless_missing(fs::remove_file(to.join(SPARE)))?;
    unless_missing(fs::rename(to.join(STATE), to.join("state.json.before-drop-in")))?;
    for (copy, place) in staged {
        fs::rename(copy, place)?;
    }
    to_handle.sync_all()?;
    unless_missing(fs::remove_file(from.join(SPARE)))?;
    unless_missing(fs::remove_file(from.join(STATE)))
}
