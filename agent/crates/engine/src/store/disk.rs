//! All that the store does to its files while the agent serves. Every call here can block.

use std::io;
use std::path::{Path, PathBuf};

use npu_agent_state::StateFile;
use thiserror::Error;
use tracing::warn;

use super::directory::{HOLDER, SPARE, STATE, StateDirectory, Unopened};
use super::load::Untouchable;
use crate::clock;

#[derive(Debug, Error)]
pub enum DiskError {
    #[error(transparent)]
    Untouchable(#[from] Untouchable),
    #[error("cannot use {0}: {1}")]
    Directory(PathBuf, io::Error),
    #[error("{holder} has taken {path}")]
    Taken { path: PathBuf, holder: String },
    #[error("{0} has a state that could not be read at start; restart the agent to use it")]
    Unread(PathBuf),
    #[error("{0} is a mount of a directory that was deleted; only a new pod can mount it again")]
    MountDeleted(PathBuf),
    #[error("cannot write {0}: {1}")]
    Write(PathBuf, io::Error),
}

pub struct Disk {
    path: PathBuf,
    /// `None` until it could be locked. It stays locked even while it may not be written.
    directory: Option<StateDirectory>,
    untouchable: Option<Untouchable>,
    /// What the state file should hold.
    latest: Vec<u8>,
}

impl Disk {
    pub fn new(
        path: PathBuf,
        directory: Option<StateDirectory>,
        untouchable: Option<Untouchable>,
    ) -> Self {
        Self { path, directory, untouchable, latest: Vec::new() }
    }

    /// Writes `new`. Without one, it writes the last state again if the file no longer has that.
    pub fn update(&mut self, new: Option<StateFile>, with_spare: bool) -> Result<(), DiskError> {
        if let Some(why) = &self.untouchable {
            return Err(why.clone().into());
        }
        let directory = match &mut self.directory {
            Some(directory) => directory,
            None => self.directory.insert(lock_unused(&self.path)?),
        };
        follow(directory, &self.path)?;
        if !directory.file(HOLDER).exists() {
            directory.name_holder();
        }
        let failed = |name: &str, error| DiskError::Write(self.path.join(name), error);
        if let Some(new) = new {
            self.latest = new.encode().map_err(|error| failed(STATE, error.into()))?;
            directory.write(&self.latest).map_err(|error| failed(STATE, error))?;
        } else if !directory.holds(STATE, &self.latest) {
            let path = directory.file(STATE);
            warn!(path = %path.display(), "the state file was deleted or changed, and is written again");
            directory.write(&self.latest).map_err(|error| failed(STATE, error))?;
        }
        if with_spare && !directory.holds(SPARE, &self.latest) {
            directory.write_spare(&self.latest).map_err(|error| failed(SPARE, error))?;
        }
        Ok(())
    }
}

fn lock(path: &Path) -> Result<StateDirectory, DiskError> {
    StateDirectory::lock(path).map_err(|unopened| match unopened {
        Unopened::HeldBy(holder) => DiskError::Taken { path: path.to_owned(), holder },
        Unopened::Unusable(error) => DiskError::Directory(path.to_owned(), error),
    })
}

/// A directory that could not be created at start may be usable by now. If it holds a state, this
/// agent has not read it and must not replace it.
fn lock_unused(path: &Path) -> Result<StateDirectory, DiskError> {
    let directory = lock(path)?;
    if [STATE, SPARE].iter().any(|name| directory.file(name).exists()) {
        return Err(DiskError::Unread(path.to_owned()));
    }
    Ok(directory)
}

/// Moves the lock to the directory that is at `path` now, which is created if there is none.
fn follow(directory: &mut StateDirectory, path: &Path) -> Result<(), DiskError> {
    let unusable = |error| DiskError::Directory(path.to_owned(), error);
    if directory.is_in_place().map_err(unusable)? {
        if directory.is_deleted() {
            return Err(DiskError::MountDeleted(path.to_owned()));
        }
        return Ok(());
    }
    let new = lock(path)?;
    // As after a late mount. This agent has not read that state, so an operator may want it.
    if new.file(STATE).exists() {
        let stamp = clock::unix_time().as_millis() as u64;
        let kept = new.set_aside(STATE, "replaced", stamp).map_err(unusable)?;
        warn!(path = %kept.display(), "another state had taken the place of ours, and is set aside");
    }
    warn!(path = %path.display(), "the state directory was deleted or replaced, and is filled again");
    *directory = new;
    Ok(())
}
