//! Writes the history files, and keeps them within their age and size. Every call can block.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use nix::sys::statvfs::statvfs;
use npu_agent_model::{Moment, Timestamp};
use tracing::warn;

use crate::contents::Contents;
use crate::directory::Directory;
use crate::entry::Entry;
use crate::identity::Identity;
use crate::record::REMEMBERED;
use crate::thinning::thin;

const MAX_BYTES: u64 = 16 << 20;
/// The space is divided as if the node had at least this many chips.
const MIN_SHARES: u64 = 16;
const MAX_DEPARTED: usize = 64;
const BLOCK_BYTES: u64 = 4096;
/// This much of the disk is left for the state file, besides twice that file's size.
const RESERVED_BYTES: u64 = 256 << 10;

/// What is to be added to one chip's file.
#[derive(Clone, Default)]
pub struct Addition {
    pub name: String,
    /// The files that the chip had before its die id was known. They become part of this one.
    pub absorbs: Vec<String>,
    /// The chip's own line. It is written only if it has changed, or the file is new.
    pub chip_line: String,
    pub chip_changed: bool,
    pub lines: String,
}

/// Whose the files are.
#[derive(Default)]
pub struct Owners {
    pub present: Vec<String>,
    /// The one that is least worth keeping comes first.
    pub departed: Vec<String>,
}

/// What a new agent needs of a file to go on with it.
pub struct Resumed {
    pub name: String,
    pub identity: Identity,
    /// When the chip's own line was written.
    pub at: Moment,
    /// Those that are ongoing, or may turn out to be.
    pub entries: Vec<Entry>,
}

/// What a visit to the disk has done.
#[derive(Default)]
pub struct Outcome {
    pub written: Vec<String>,
    pub deleted: Vec<String>,
    /// The damaged lines that were found and removed.
    pub damaged_lines: u64,
    /// The first failure. It does not keep the other files from being written.
    pub error: Option<String>,
}

pub struct Archive {
    state_dir: PathBuf,
    directory: Directory,
    max_bytes: u64,
    now: Timestamp,
    outcome: Outcome,
}

/// Reads the files one at a time. One that cannot be read is skipped here, and the first sweep
/// reports it.
pub fn resume(directory: &Directory, now: Moment) -> Vec<Resumed> {
    let resume_file = |name: String| {
        let bytes = directory.read([&name]).ok()?;
        let Contents { chip, mut entries, .. } = Contents::parse(&bytes);
        let (at, identity) = match chip {
            Some((line, identity)) => (line.at, identity),
            None => (now, Identity { slot: entries.last()?.1.slot.clone(), ..Identity::default() }),
        };
        entries.retain(|(line, entry)| {
            entry.ongoing || (entry.end_unseen && now.since(line.at) < REMEMBERED)
        });
        let entries = entries.into_iter().map(|(_, entry)| entry).collect();
        Some(Resumed { name, identity, at, entries })
    };
    directory.sizes().unwrap_or_default().into_keys().filter_map(resume_file).collect()
}

impl Archive {
    /// On a small file system the history takes at most a quarter.
    pub fn new(state_dir: &Path, now: Timestamp) -> Self {
        let disk_bytes = statvfs(state_dir).map_or(0, |disk| disk.blocks() * disk.fragment_size());
        let max_bytes = if disk_bytes == 0 { MAX_BYTES } else { MAX_BYTES.min(disk_bytes / 4) };
        Self::with_limit(state_dir, max_bytes, now)
    }

    pub fn with_limit(state_dir: &Path, max_bytes: u64, now: Timestamp) -> Self {
        let (state_dir, directory) = (state_dir.to_owned(), Directory::within(state_dir));
        Self { state_dir, directory, max_bytes, now, outcome: Outcome::default() }
    }

    /// With `sweep`, every file is also checked for damage and for entries that have expired.
    pub fn update(mut self, additions: &[Addition], owners: &Owners, sweep: bool) -> Outcome {
        if let Err(error) = self.update_all(additions, owners, sweep) {
            self.note_failure(self.directory.path.clone(), &error);
        }
        self.outcome
    }

    fn update_all(&mut self, new: &[Addition], owners: &Owners, sweep: bool) -> io::Result<()> {
        // The node's chips share 11 parts of 16 equally. Those that have left get 4 and whatever
        // the others do not use, and the last part is for the copy of a file that is rewritten.
        let quota = self.max_bytes / 16 * 11 / MIN_SHARES.max(owners.present.len() as u64);
        if sweep {
            self.directory.remove_temporaries()?;
            for name in self.directory.sizes()?.keys() {
                self.attempt(name, |archive| archive.sweep(name, owners));
            }
        }
        let sizes = self.directory.sizes()?;
        for addition in new {
            let size = sizes.get(&addition.name).copied().unwrap_or(0);
            if self.attempt(&addition.name, |archive| archive.add(addition, size, quota)) {
                self.outcome.written.push(addition.name.clone());
            }
        }
        // The quota falls when chips are added to the node.
        for (name, size) in self.directory.sizes()? {
            if size > quota && owners.present.contains(&name) {
                self.attempt(&name, |archive| archive.shrink(&name, quota / 4 * 3));
            }
        }
        self.limit_departed(owners)
    }

    /// Returns whether the work on this file succeeded.
    fn attempt(&mut self, name: &str, work: impl FnOnce(&mut Self) -> io::Result<()>) -> bool {
        let outcome = work(self);
        match &outcome {
            // That is the same for every file, and should stay one problem.
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                self.note_failure(self.directory.path.clone(), error);
            }
            Err(error) => self.note_failure(self.directory.path.join(name), error),
            Ok(()) => {}
        }
        outcome.is_ok()
    }

    fn note_failure(&mut self, path: PathBuf, error: &io::Error) {
        self.outcome.error.get_or_insert(format!("{}: {error}", path.display()));
    }

    fn add(&mut self, addition: &Addition, size: u64, quota: u64) -> io::Result<()> {
        let Addition { name, absorbs, chip_line, chip_changed, lines } = addition;
        let chip_line = if *chip_changed || size == 0 { chip_line.as_str() } else { "" };
        let new = [chip_line, lines].concat();
        self.ensure_room(new.len())?;
        self.directory.create()?;
        if absorbs.is_empty() && size + new.len() as u64 <= quota {
            self.directory.append(name, new.as_bytes())?;
            return if size == 0 { self.directory.sync() } else { Ok(()) };
        }
        let mut bytes = self.directory.read([name].into_iter().chain(absorbs))?;
        bytes.extend(new.as_bytes());
        // The free quarter takes many appends before the file is rewritten again.
        self.rewrite(name, Contents::parse(&bytes), quota / 4 * 3)?;
        absorbs.iter().try_for_each(|name| self.directory.remove(name))
    }

    fn sweep(&mut self, name: &String, owners: &Owners) -> io::Result<()> {
        let bytes = self.directory.read([name])?;
        let mut contents = Contents::parse(&bytes);
        let has_changed = contents.expire(self.now);
        let is_empty = contents.entries.is_empty() && contents.unknown.is_empty();
        if is_empty && !owners.present.contains(name) {
            self.outcome.damaged_lines += contents.damaged_lines;
            self.delete(name)
        } else if has_changed || contents.damaged_lines > 0 {
            self.rewrite(name, contents, u64::MAX)
        } else {
            Ok(())
        }
    }

    fn shrink(&mut self, name: &String, limit: u64) -> io::Result<()> {
        let bytes = self.directory.read([name])?;
        self.rewrite(name, Contents::parse(&bytes), limit)
    }

    fn rewrite(&mut self, name: &str, mut contents: Contents, limit: u64) -> io::Result<()> {
        contents.expire(self.now);
        thin(&mut contents, usize::try_from(limit).unwrap_or(usize::MAX));
        let text = contents.encode(self.now.at);
        self.ensure_room(text.len())?;
        self.directory.replace(name, &text)?;
        self.outcome.damaged_lines += contents.damaged_lines;
        self.directory.sync()
    }

    fn delete(&mut self, name: &str) -> io::Result<()> {
        self.directory.remove(name)?;
        self.outcome.deleted.push(name.to_owned());
        Ok(())
    }

    /// Halves the largest file of a chip that has left, until all files fit. One is deleted only
    /// if there are too many, or none can be made smaller.
    fn limit_departed(&mut self, owners: &Owners) -> io::Result<()> {
        let mut last_halved = None;
        loop {
            let mut sizes = self.directory.sizes()?;
            let is_over = used_bytes(&sizes) > self.max_bytes / 16 * 15;
            sizes.retain(|name, _| !owners.present.contains(name));
            let largest = sizes.iter().map(|(name, size)| (*size, name.clone())).max();
            let worth = |name: &&String| owners.departed.iter().position(|other| other == *name);
            let (Some(largest), Some(least)) = (largest, sizes.keys().min_by_key(worth)) else {
                return Ok(());
            };
            let can_shrink = largest.0 > 2 * BLOCK_BYTES && last_halved.as_ref() != Some(&largest);
            if sizes.len() > MAX_DEPARTED || (is_over && !can_shrink) {
                warn!(file = least, "no room for the history of a chip that has left; deleting it");
                self.delete(least)?;
            } else if is_over {
                self.shrink(&largest.1, largest.0 / 2)?;
                last_halved = Some(largest);
            } else {
                return Ok(());
            }
        }
    }

    fn ensure_room(&self, bytes: usize) -> io::Result<()> {
        let disk = statvfs(&self.state_dir)?;
        let state_bytes = self.state_dir.join("state.json").metadata().map_or(0, |file| file.len());
        let needed = (RESERVED_BYTES + bytes as u64).saturating_add(state_bytes.saturating_mul(2));
        // Some file systems do not count their blocks.
        if disk.blocks() > 0
            && disk.blocks_available().saturating_mul(disk.fragment_size()) < needed
        {
            let why = "the disk is nearly full, and the rest is left for state.json";
            return Err(io::Error::new(io::ErrorKind::StorageFull, why));
        }
        Ok(())
    }
}

fn used_bytes(sizes: &BTreeMap<String, u64>) -> u64 {
    sizes.values().map(|size| size.next_multiple_of(BLOCK_BYTES)).sum()
}
