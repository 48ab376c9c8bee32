//! The directory of history files: their names, and reading and appending. Every call can block.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use npu_agent_engine::atomic_file;
use tracing::{info, warn};

/// Its name within the state directory.
pub const DIRECTORY: &str = "history";
/// The format's version is part of each file's name, so damage cannot hide it, and releases with
/// different formats never write the same file.
const VERSION: u32 = 1;
const TEMPORARY_PREFIX: &str = "rewrite-";
const FILE_MODE: u32 = 0o600;
/// Only the end of a larger file is read. The agent makes none of half this size.
const MAX_READ_BYTES: u64 = 2 << 20;
const MAX_ID_CHARACTERS: usize = 48;

/// The name of the file for a die id or a device id. The id is untrusted, so only its letters and
/// digits are used, and its checksum tells it from other ids with the same ones.
pub fn file_name(prefix: &str, id: &str) -> String {
    let safe = |character: char| if character.is_ascii_alphanumeric() { character } else { '-' };
    let readable: String = id.chars().take(MAX_ID_CHARACTERS).map(safe).collect();
    format!("{prefix}-{readable}-{:08x}.v{VERSION}.jsonl", crc32fast::hash(id.as_bytes()))
}

fn version_of(name: &str) -> Option<u32> {
    name.strip_suffix(".jsonl")?.rsplit_once(".v")?.1.parse().ok()
}

fn is_temporary(name: &str) -> bool {
    name.starts_with(TEMPORARY_PREFIX) && name.ends_with(".new")
}

#[derive(Clone)]
pub struct Directory {
    pub path: PathBuf,
}

impl Directory {
    pub fn within(state_dir: &Path) -> Self {
        Self { path: state_dir.join(DIRECTORY) }
    }

    /// The state directory is not created here. That is for the store, which has to lock it.
    pub fn create(&self) -> io::Result<()> {
        match fs::create_dir(&self.path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            created => created,
        }
    }

    /// The sizes of the regular files with such names.
    fn list(&self, wanted: impl Fn(&str) -> bool) -> io::Result<BTreeMap<String, u64>> {
        let listing = match fs::read_dir(&self.path) {
            Err(error) if is_absence(&error) => return Ok(BTreeMap::new()),
            listing => listing?,
        };
        let mut sizes = BTreeMap::new();
        for file in listing {
            let file = file?;
            if let (Ok(name), Ok(metadata)) = (file.file_name().into_string(), file.metadata())
                && metadata.is_file()
                && wanted(&name)
            {
                sizes.insert(name, metadata.len());
            }
        }
        Ok(sizes)
    }

    /// The sizes of the files of this build's version.
    pub fn sizes(&self) -> io::Result<BTreeMap<String, u64>> {
        self.list(|name| version_of(name) == Some(VERSION))
    }

    pub fn count_newer(&self) -> io::Result<usize> {
        Ok(self.list(|name| version_of(name) > Some(VERSION))?.len())
    }

    /// Removes what a crash in the middle of [`Self::replace`] has left.
    pub fn remove_temporaries(&self) -> io::Result<()> {
        self.list(is_temporary)?.keys().try_for_each(|name| self.remove(name))
    }

    /// Opening a pipe could block for ever, and a link could lead out of the directory.
    fn open(&self, name: &str, options: &mut OpenOptions) -> io::Result<File> {
        let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
        let file = options.read(true).custom_flags(flags.bits()).open(self.path.join(name))?;
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(io::Error::other("it is not a regular file"))
        }
    }

    /// The contents of these files, each followed by a line feed. A missing file counts as empty.
    pub fn read<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for name in names {
            let mut file = match self.open(name, &mut File::options()) {
                Err(error) if is_absence(&error) => continue,
                opened => opened?,
            };
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(MAX_READ_BYTES)))?;
            file.take(MAX_READ_BYTES).read_to_end(&mut bytes)?;
            bytes.push(b'\n');
        }
        Ok(bytes)
    }

    pub fn append(&self, name: &str, lines: &[u8]) -> io::Result<()> {
        let mut file =
            self.open(name, File::options().append(true).create(true).mode(FILE_MODE))?;
        let length = file.metadata()?.len();
        let mut last = [b'\n'];
        if length > 0 {
            file.read_exact_at(&mut last, length - 1)?;
        }
        // After a torn write, the new lines must not continue the torn one.
        let separator: &[u8] = if last == [b'\n'] { b"" } else { b"\n" };
        let written = file.write_all(&[separator, lines].concat()).and_then(|()| file.sync_data());
        if written.is_err() {
            // If this fails too, readers skip the torn line.
            let _ = file.set_len(length);
        }
        written
    }

    pub fn replace(&self, name: &str, text: &str) -> io::Result<()> {
        atomic_file::replace(&self.path.join(name), text.as_bytes(), FILE_MODE, TEMPORARY_PREFIX)
    }

    /// Makes new and replaced files outlast a power cut.
    pub fn sync(&self) -> io::Result<()> {
        File::open(&self.path)?.sync_all()
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.path.join(name)) {
            Err(error) if is_absence(&error) => Ok(()),
            removed => removed,
        }
    }
}

fn is_absence(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// Removes the history files of every version from a state directory, and returns their paths.
pub fn remove_all(state_dir: &Path) -> io::Result<Vec<PathBuf>> {
    let directory = Directory::within(state_dir);
    let mut removed = Vec::new();
    for name in directory.list(|name| version_of(name).is_some() || is_temporary(name))?.keys() {
        directory.remove(name)?;
        removed.push(directory.path.join(name));
    }
    // This fails, and the directory stays, if it holds other files.
    let _ = fs::remove_dir(&directory.path);
    Ok(removed)
}

/// Adds the history in a drop-in's state directory to that in `to`. Both must be locked.
pub fn inherit(from: &Path, to: &Path) {
    match move_files(&Directory::within(from), &Directory::within(to)) {
        Ok(0) => {}
        Ok(files) => info!(from = %from.display(), files, "took over the drop-in's history"),
        Err(error) => warn!(%error, "cannot take over the drop-in's history"),
    }
}

/// A move that is cut short can be repeated, since a repeated line replaces its first copy.
fn move_files(from: &Directory, to: &Directory) -> io::Result<usize> {
    let names = from.sizes()?;
    for name in names.keys() {
        to.create()?;
        to.append(name, &from.read([name])?)?;
        to.sync()?;
        from.remove(name)?;
    }
    let _ = fs::remove_dir(&from.path);
    Ok(names.len())
}
