//! The state directory: its lock, and a state file that is complete at every moment.
//!
//! A write goes to a spare file, which is then exchanged with the state file. Both are padded with
//! spaces and overwritten in place. So a write needs no new disk space, and a separation is stored
//! even when the disk is full.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, bail};
use nix::fcntl::{RenameFlags, renameat2};

pub const STATE: &str = "state.json";
/// The spare file. Between writes it has the state of one write earlier.
const STAGED: &str = "state.json.new";
/// Says which agent has the lock, for the message of an agent that finds it taken.
const HOLDER: &str = "holder";
const MAX_STATE_BYTES: u64 = 64 << 20;
const MIN_PADDED_BYTES: usize = 64 << 10;

pub struct StateDirectory {
    path: PathBuf,
    /// The directory itself is locked, since that needs no space on a full disk. Probes do not
    /// inherit the lock.
    lock: File,
    /// The latest exchange of the two files has reached the disk. Until it has, the spare file may
    /// still be the state file there, and must not be overwritten.
    exchange_synced: AtomicBool,
}

pub enum Unopened {
    HeldBy(String),
    Unusable(io::Error),
}

impl StateDirectory {
    /// Takes the lock without writing the [`HOLDER`] file.
    fn lock_anonymously(path: &Path) -> Result<Self, Unopened> {
        let lock =
            fs::create_dir_all(path).and_then(|()| File::open(path)).map_err(Unopened::Unusable)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(Unopened::Unusable(error)),
            Err(TryLockError::WouldBlock) => {
                let holder = match fs::read_to_string(path.join(HOLDER)) {
                    Ok(name) if !name.is_empty() => name,
                    _ => "another agent".to_owned(),
                };
                return Err(Unopened::HeldBy(holder));
            }
        }
        Ok(Self { path: path.to_owned(), lock, exchange_synced: AtomicBool::new(false) })
    }

    pub fn lock(path: &Path) -> Result<Self, Unopened> {
        let directory = Self::lock_anonymously(path)?;
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let holder = format!("the agent with PID {} on {}", std::process::id(), host.trim());
        // This only improves a message, so it may fail, as it does on a full disk.
        let _ = fs::write(path.join(HOLDER), holder);
        Ok(directory)
    }

    pub fn state_file(&self) -> PathBuf {
        self.path.join(STATE)
    }

    /// `None` if there is no state file.
    pub fn read(&self) -> io::Result<Option<Vec<u8>>> {
        let file = match File::open(self.state_file()) {
            Ok(file) => file,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(error),
        };
        let mut bytes = Vec::new();
        file.take(MAX_STATE_BYTES).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    /// Renames a damaged state file, and returns its new path.
    pub fn set_aside(&self, stamp: u64) -> io::Result<PathBuf> {
        let aside = self.path.join(format!("{STATE}.damaged-{stamp}"));
        fs::rename(self.state_file(), &aside)?;
        // An operator may want the previous state back, so keep the spare file too if there is one.
        let _ =
            fs::rename(self.path.join(STAGED), self.path.join(format!("{STATE}.previous-{stamp}")));
        Ok(aside)
    }

    pub fn write(&self, bytes: &[u8]) -> io::Result<()> {
        let staged = self.path.join(STAGED);
        let size = padded_size(bytes.len());
        if !self.exchange_synced.swap(false, Ordering::Relaxed) {
            self.lock.sync_all()?;
        }
        overwrite(&staged, bytes, size)?;
        // This fails on the first write, when there is no state file, and on some file systems.
        if renameat2(&self.lock, STAGED, &self.lock, STATE, RenameFlags::RENAME_EXCHANGE).is_err() {
            fs::rename(&staged, self.state_file())?;
        }
        self.lock.sync_all()?;
        self.exchange_synced.store(true, Ordering::Relaxed);
        if staged.metadata().map_or(0, |spare| spare.len()) < size as u64 {
            // Reserve space for the next write. This write has succeeded even if that fails.
            let _ = overwrite(&staged, &[], size);
        }
        Ok(())
    }
}

/// The size to which a state is padded, so that it can grow without needing new disk space.
fn padded_size(length: usize) -> usize {
    let doubled = (length * 2).next_power_of_two();
    doubled.clamp(MIN_PADDED_BYTES, MAX_STATE_BYTES as usize / 2).max(length)
}

/// Writes `bytes` in place, and pads them to `size` as far as the disk allows.
fn overwrite(path: &Path, bytes: &[u8], size: usize) -> io::Result<()> {
    let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
    file.write_all(bytes)?;
    let _ = file.write_all(&vec![b' '; size - bytes.len()]);
    let end = file.stream_position()?;
    file.set_len(end)?;
    file.sync_all()
}

/// The state directory of an agent that has stopped, locked so that no agent starts.
pub struct Leftovers {
    _locked: StateDirectory,
}

impl Leftovers {
    /// `None` if the directory does not exist.
    pub fn claim(path: &Path) -> anyhow::Result<Option<Self>> {
        let unusable = || format!("cannot use {}", path.display());
        if !path.try_exists().with_context(unusable)? {
            return Ok(None);
        }
        match StateDirectory::lock_anonymously(path) {
            Ok(directory) => Ok(Some(Self { _locked: directory })),
            Err(Unopened::HeldBy(holder)) => bail!("{holder} is running; stop it first"),
            Err(Unopened::Unusable(error)) => Err(error).with_context(unusable),
        }
    }

    /// Whether a file of this name is one of the store's.
    pub fn includes(name: &str) -> bool {
        [STATE, STAGED, HOLDER].contains(&name) || name.starts_with(&format!("{STATE}."))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_write_takes_no_new_room_and_damage_spares_the_state_before_it() {
        let dir = tempfile::tempdir().unwrap();
        let Ok(directory) = StateDirectory::lock_anonymously(dir.path()) else {
            panic!("not locked")
        };
        let room_after = |text: &str| {
            directory.write(text.as_bytes()).unwrap();
            assert_eq!(fs::read_to_string(directory.state_file()).unwrap().trim_end(), text);
            let files = [STATE, STAGED].map(|name| dir.path().join(name).metadata().unwrap());
            BTreeSet::from(files.map(|file| (file.ino(), file.len())))
        };
        let first = room_after("{}");
        for text in ["x".repeat(20_000), "y".repeat(10), "z".to_owned()] {
            assert_eq!(room_after(&text), first);
        }
        directory.set_aside(7).unwrap();
        room_after("{}");
        let previous = fs::read_to_string(dir.path().join("state.json.previous-7")).unwrap();
        assert_eq!(previous.trim_end(), "y".repeat(10));
    }
}
