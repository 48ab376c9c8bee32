//! The directories on the host that hold a job's control files.
//!
//! Jobs mount these directories and can write to them, so no symbolic link in them is ever followed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{self, OFlag};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, unlinkat};

/// A kind of ConfigMap that is mirrored into files.
pub struct Kind {
    /// Under the `job-files-root` setting. It has one directory for each job.
    pub parent: &'static str,
    /// The ConfigMap's name is this and the job's name.
    pub prefix: &'static str,
    /// Each key becomes a file of that name.
    pub keys: &'static [&'static str],
}

pub const KINDS: [Kind; 2] = [
    Kind { parent: "restore/reset", prefix: "reset-config-", keys: &["reset.json", "restartType"] },
    Kind {
        parent: "cluster-info/datatrace-config",
        prefix: "data-trace-",
        keys: &["profilingSwitch"],
    },
];
const TEMPORARY_FILE: &str = ".npu-agent.new";
const OPEN_DIRECTORY: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_CLOEXEC);

#[derive(Clone)]
pub struct JobDirectory {
    pub parent: PathBuf,
    /// `<namespace>.<ConfigMap's name>`.
    pub name: String,
    pub keys: &'static [&'static str],
}

impl JobDirectory {
    /// Returns the parent and the directory itself.
    fn open(&self, create: bool) -> nix::Result<(OwnedFd, OwnedFd)> {
        let parent = fcntl::open(&self.parent, OPEN_DIRECTORY, Mode::empty())?;
        if create {
            match mkdirat(&parent, &*self.name, Mode::from_bits_truncate(0o755)) {
                Ok(()) | Err(Errno::EEXIST) => {}
                Err(error) => return Err(error),
            }
        }
        let flags = OPEN_DIRECTORY | OFlag::O_NOFOLLOW;
        let directory = fcntl::openat(&parent, &*self.name, flags, Mode::empty())?;
        Ok((parent, directory))
    }

    /// Writes the file of each key that `data` has, and removes the files of the other keys.
    pub fn mirror(&self, data: &BTreeMap<String, String>) -> io::Result<()> {
        let (_, directory) = match self.open(!data.is_empty()) {
            Err(Errno::ENOENT) if data.is_empty() => return Ok(()),
            opened => opened?,
        };
        for key in self.keys {
            match data.get(*key) {
                Some(text) => replace_file(&directory, key, text)?,
                None => remove_file(&directory, key)?,
            }
        }
        Ok(())
    }

    /// Removes the agent's files, and the directory unless the job has left files of its own in it.
    pub fn remove(&self) {
        if self.mirror(&BTreeMap::new()).is_ok()
            && let Ok((parent, _)) = self.open(false)
        {
            let _ = unlinkat(&parent, &*self.name, UnlinkatFlags::RemoveDir);
        }
    }
}

/// Unlike `atomic_file::replace`, this resolves no path, so a job cannot redirect the write.
fn replace_file(directory: &OwnedFd, name: &str, text: &str) -> io::Result<()> {
    remove_file(directory, TEMPORARY_FILE)?;
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    let file = fcntl::openat(directory, TEMPORARY_FILE, flags, Mode::from_bits_truncate(0o644))?;
    File::from(file).write_all(text.as_bytes())?;
    fcntl::renameat(directory, TEMPORARY_FILE, directory, name)?;
    Ok(())
}

fn remove_file(directory: &OwnedFd, name: &str) -> nix::Result<()> {
    match unlinkat(directory, name, UnlinkatFlags::NoRemoveDir) {
        Err(Errno::ENOENT) => Ok(()),
        result => result,
    }
}

/// The directories under `root` that hold jobs' directories.
pub fn parents(root: &Path) -> [PathBuf; 2] {
    KINDS.map(|kind| root.join(kind.parent))
}

/// Removes the agent's files from a job's directory. Returns whether it had some, and all are gone.
pub fn remove(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str());
    let (Some(parent), Some(name)) = (path.parent(), name) else { return false };
    let kind = KINDS.iter().find(|kind| name.contains(&format!(".{}", kind.prefix)));
    let Some(kind) = kind else { return false };
    let has_files = || kind.keys.iter().any(|key| path.join(key).symlink_metadata().is_ok());
    let had_files = has_files();
    JobDirectory { parent: parent.to_owned(), name: name.to_owned(), keys: kind.keys }.remove();
    had_files && !has_files()
}
