//! The state directory: its lock, and a state file that is complete at every moment.
//!
//! A write goes to a spare file, which is then exchanged with the state file. Both are padded with
//! spaces and overwritten in place. So a write needs no new disk space, and a separation is stored
//! even when the disk is full.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{RenameFlags, renameat2};

pub const STATE: &str = "state.json";
/// After a write it has the state of one write earlier, until it is brought up to date.
pub const SPARE: &str = "state.json.new";
/// Says which agent has the lock, for the message of an agent that finds it taken.
pub const HOLDER: &str = "holder";
const MAX_STATE_BYTES: u64 = 64 << 20;
const MIN_PADDED_BYTES: usize = 64 << 10;

pub struct StateDirectory {
    path: PathBuf,
    /// The directory itself is locked, since that needs no space on a full disk. Probes do not
    /// inherit the lock.
    lock: File,
    /// The latest exchange of the two files has reached the disk. Until it has, the spare file may
    /// still be the state file there, and must not be overwritten.
    exchange_synced: bool,
}

pub enum Unopened {
    HeldBy(String),
    Unusable(io::Error),
}

impl StateDirectory {
    /// Takes the lock without writing the [`HOLDER`] file.
    pub fn lock_anonymously(path: &Path) -> Result<Self, Unopened> {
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
        Ok(Self { path: path.to_owned(), lock, exchange_synced: false })
    }

    pub fn lock(path: &Path) -> Result<Self, Unopened> {
        let directory = Self::lock_anonymously(path)?;
        directory.name_holder();
        Ok(directory)
    }

    pub fn name_holder(&self) {
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let holder = format!("the agent with PID {} on {}", std::process::id(), host.trim());
        // This only improves a message, so it may fail, as it does on a full disk.
        let _ = fs::write(self.file(HOLDER), holder);
    }

    /// Whether the path still leads to the directory that is locked.
    pub fn is_in_place(&self) -> io::Result<bool> {
        let locked = self.lock.metadata()?;
        match self.path.metadata() {
            Ok(found) => Ok((found.dev(), found.ino()) == (locked.dev(), locked.ino())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }

    pub fn is_deleted(&self) -> bool {
        self.lock.metadata().is_ok_and(|locked| locked.nlink() == 0)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// `None` if there is no such file.
    pub fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        match read_regular(&self.file(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some),
        }
    }

    pub fn holds(&self, name: &str, bytes: &[u8]) -> bool {
        read_regular(&self.file(name)).is_ok_and(|found| found.trim_ascii_end() == bytes)
    }

    /// Renames a file to `state.json.<label>-<stamp>`, and returns that path.
    pub fn set_aside(&self, name: &str, label: &str, stamp: u64) -> io::Result<PathBuf> {
        let aside = self.aside(label, stamp);
        fs::rename(self.file(name), &aside)?;
        Ok(aside)
    }

    /// Copies the state file to `state.json.<label>-<stamp>`, and returns that path.
    pub fn copy_aside(&self, label: &str, stamp: u64) -> io::Result<PathBuf> {
        let aside = self.aside(label, stamp);
        let copied =
            fs::copy(self.file(STATE), &aside).and_then(|_| File::open(&aside)?.sync_all());
        if copied.is_err() {
            let _ = fs::remove_file(&aside);
        }
        copied.map(|()| aside)
    }

    fn aside(&self, label: &str, stamp: u64) -> PathBuf {
        self.file(&format!("{STATE}.{label}-{stamp}"))
    }

    /// Makes the spare the state file, so that the next write does not overwrite the only good copy.
    pub fn promote_spare(&self) -> io::Result<()> {
        fs::rename(self.file(SPARE), self.file(STATE))
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_spare(bytes)?;
        self.exchange_synced = false;
        // This fails on the first write, when there is no state file, and on some file systems.
        if renameat2(&self.lock, SPARE, &self.lock, STATE, RenameFlags::RENAME_EXCHANGE).is_err() {
            self.promote_spare()?;
        }
        self.sync_exchange()?;
        let spare_size = self.file(SPARE).metadata().map_or(0, |spare| spare.len());
        if spare_size < padded_size(bytes.len()) as u64 {
            // Reserve space for the next write. This write has succeeded even if that fails.
            let _ = self.write_spare(bytes);
        }
        Ok(())
    }

    pub fn write_spare(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.sync_exchange()?;
        overwrite(&self.file(SPARE), bytes)
    }

    fn sync_exchange(&mut self) -> io::Result<()> {
        if !self.exchange_synced {
            self.lock.sync_all()?;
            self.exchange_synced = true;
        }
        Ok(())
    }
}

/// Reading a pipe or a device may never end, so either is an error.
pub fn read_regular(path: &Path) -> io::Result<Vec<u8>> {
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::with_capacity(metadata.len().min(MAX_STATE_BYTES) as usize);
    File::open(path)?.take(MAX_STATE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The size to which a state is padded, so that it can grow without needing new disk space.
fn padded_size(length: usize) -> usize {
    let doubled = (length * 2).next_power_of_two();
    doubled.clamp(MIN_PADDED_BYTES, MAX_STATE_BYTES as usize / 2).max(length)
}

/// Writes `bytes` in place, and pads them as far as the disk allows. Padding that is already there
/// is not written again.
fn overwrite(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let size = padded_size(bytes.len());
    let padding_from = match read_regular(path) {
        Ok(old) if old.len() >= size => old.trim_ascii_end().len().min(size),
        _ => size,
    };
    let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
    file.write_all(bytes)?;
    let end = match file.write_all(&vec![b' '; padding_from.saturating_sub(bytes.len())]) {
        Ok(()) => size as u64,
        Err(_) => file.stream_position()?,
    };
    file.set_len(end)?;
    file.sync_all()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_write_takes_no_new_room_and_leaves_the_state_before_it_in_the_spare() {
        let dir = tempfile::tempdir().unwrap();
        let Ok(mut directory) = StateDirectory::lock_anonymously(dir.path()) else {
            panic!("not locked")
        };
        let mut room_after = |text: &str| {
            directory.write(text.as_bytes()).unwrap();
            assert_eq!(fs::read_to_string(directory.file(STATE)).unwrap().trim_end(), text);
            let files = [STATE, SPARE].map(|name| dir.path().join(name).metadata().unwrap());
            BTreeSet::from(files.map(|file| (file.ino(), file.len())))
        };
        let first = room_after("{}");
        for text in ["x".repeat(20_000), "y".repeat(10), "z".to_owned()] {
            assert_eq!(room_after(&text), first);
        }
        assert!(directory.holds(SPARE, "y".repeat(10).as_bytes()));
    }
}
