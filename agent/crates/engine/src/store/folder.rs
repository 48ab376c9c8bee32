//! The state folder: its lock, and a file that is whole at every moment.
//!
//! Two files take turns at being the state. Each is padded with spaces and overwritten in place, so
//! a write needs no new room, and a separation made on a full disk is still stored.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, bail};
use nix::fcntl::{RenameFlags, renameat2};

pub const STATE: &str = "state.json";
const STAGED: &str = "state.json.new";
const HOLDER: &str = "holder";
const MAX_STATE_BYTES: u64 = 64 << 20;
const MIN_ROOM_BYTES: usize = 64 << 10;

pub struct Folder {
    path: PathBuf,
    /// The folder itself, since locking it needs no room on a full disk. Probes do not inherit it.
    lock: File,
    /// The disk is known to agree on which of the two files is the state.
    settled: AtomicBool,
}

pub enum Unopened {
    HeldBy(String),
    Unusable(io::Error),
}

impl Folder {
    fn lock_unsigned(path: &Path) -> Result<Self, Unopened> {
        let lock =
            fs::create_dir_all(path).and_then(|()| File::open(path)).map_err(Unopened::Unusable)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(Unopened::Unusable(error)),
            Err(TryLockError::WouldBlock) => {
                let holder =
                    fs::read_to_string(path.join(HOLDER)).ok().filter(|name| !name.is_empty());
                return Err(Unopened::HeldBy(holder.unwrap_or_else(|| "another agent".to_owned())));
            }
        }
        Ok(Self { path: path.to_owned(), lock, settled: AtomicBool::new(false) })
    }

    pub fn lock(path: &Path) -> Result<Self, Unopened> {
        let folder = Self::lock_unsigned(path)?;
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        // Only for a message, so a full disk may refuse it.
        let _ = fs::write(
            path.join(HOLDER),
            format!("the agent with PID {} on {}", std::process::id(), host.trim()),
        );
        Ok(folder)
    }

    pub fn state_file(&self) -> PathBuf {
        self.path.join(STATE)
    }

    pub fn read(&self) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        match File::open(self.state_file()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened?.take(MAX_STATE_BYTES).read_to_end(&mut bytes).map(|_| Some(bytes)),
        }
    }

    pub fn set_aside(&self, stamp: u64) -> io::Result<PathBuf> {
        let aside = self.path.join(format!("{STATE}.damaged-{stamp}"));
        fs::rename(self.state_file(), &aside)?;
        // If there is one, it has the state of one write earlier, which an operator may want back.
        let _ =
            fs::rename(self.path.join(STAGED), self.path.join(format!("{STATE}.previous-{stamp}")));
        Ok(aside)
    }

    pub fn write(&self, bytes: &[u8]) -> io::Result<()> {
        let staged = self.path.join(STAGED);
        let room = (bytes.len() * 2).next_power_of_two();
        let room = room.clamp(MIN_ROOM_BYTES, MAX_STATE_BYTES as usize / 2).max(bytes.len());
        if !self.settled.swap(false, Ordering::Relaxed) {
            self.lock.sync_all()?;
        }
        overwrite(&staged, bytes, room)?;
        // There is nothing to exchange with at first, and some file systems cannot.
        if renameat2(&self.lock, STAGED, &self.lock, STATE, RenameFlags::RENAME_EXCHANGE).is_err() {
            fs::rename(&staged, self.state_file())?;
        }
        self.lock.sync_all()?;
        self.settled.store(true, Ordering::Relaxed);
        if staged.metadata().map_or(0, |spare| spare.len()) < room as u64 {
            // The state is stored, whether or not there is room for the next.
            let _ = overwrite(&staged, &[], room);
        }
        Ok(())
    }
}

/// Pads `bytes` to `room`, as far as the disk allows.
fn overwrite(path: &Path, bytes: &[u8], room: usize) -> io::Result<()> {
    let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
    file.write_all(bytes)?;
    let _ = file.write_all(&vec![b' '; room - bytes.len()]);
    let end = file.stream_position()?;
    file.set_len(end)?;
    file.sync_all()
}

/// The folder of an agent that has stopped, locked so that none starts.
pub struct Leftovers {
    _locked: Folder,
}

impl Leftovers {
    pub fn claim(path: &Path) -> anyhow::Result<Option<Self>> {
        let unusable = || format!("cannot use {}", path.display());
        if !path.try_exists().with_context(unusable)? {
            return Ok(None);
        }
        match Folder::lock_unsigned(path) {
            Ok(folder) => Ok(Some(Self { _locked: folder })),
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
        let Ok(folder) = Folder::lock_unsigned(dir.path()) else { panic!("not locked") };
        let room_after = |text: &str| {
            folder.write(text.as_bytes()).unwrap();
            assert_eq!(fs::read_to_string(folder.state_file()).unwrap().trim_end(), text);
            let files = [STATE, STAGED].map(|name| dir.path().join(name).metadata().unwrap());
            BTreeSet::from(files.map(|file| (file.ino(), file.len())))
        };
        let first = room_after("{}");
        for text in ["x".repeat(20_000), "y".repeat(10), "z".to_owned()] {
            assert_eq!(room_after(&text), first);
        }
        folder.set_aside(7).unwrap();
        room_after("{}");
        let previous = fs::read_to_string(dir.path().join("state.json.previous-7")).unwrap();
        assert_eq!(previous.trim_end(), "y".repeat(10));
    }
}
