//! Chooses the copy of the state to start from, and keeps what it cannot use.
//!
//! An intact state file is always the newest copy that counts. The spare is older, or is from a write
//! that was cut short before the exchange, and so was confirmed to nobody.

use std::io;
use std::path::{Path, PathBuf};

use npu_agent_model::Timestamp;
use npu_agent_state::{Clocks, Damage, Decoded, Salvaged, StateFile};
use thiserror::Error;

use super::directory::{SPARE, STATE, StateDirectory, read_regular};
use super::notice::Notice;
use crate::clock::rfc3339;

const MAX_NAMED_VALUES: usize = 8;

#[derive(Default)]
pub struct Loaded {
    pub file: Option<StateFile>,
    pub notice: Notice,
    pub untouchable: Option<Untouchable>,
}

/// Why the files must stay as they are, so that nothing can be stored.
#[derive(Clone, Debug, Error)]
pub enum Untouchable {
    #[error("{path} is of a newer version ({version}), so it is left as it is")]
    Newer { path: PathBuf, version: u64 },
    #[error("cannot read {path}, so it is left as it is: {why}")]
    Unreadable { path: PathBuf, why: String },
    #[error("{path} cannot be used, and cannot be set aside or replaced: {why}")]
    Immovable { path: PathBuf, why: String },
}

/// Why a copy is not intact.
#[derive(Debug, Error)]
enum Flaw {
    #[error("missing")]
    Missing,
    #[error("unreadable ({0})")]
    Unreadable(io::Error),
    #[error("damaged ({0})")]
    Damaged(Damage),
}

enum Found {
    Intact(Salvaged),
    Newer(Untouchable, Option<Salvaged>),
    Flawed(Flaw, Option<Salvaged>),
}

pub fn load(directory: &StateDirectory, now: &Clocks) -> Loaded {
    let mut loader = Loader { directory, now, loaded: Loaded::default() };
    if let Err(error) = loader.choose() {
        let (path, why) = (directory.file(STATE), error.to_string());
        loader.loaded.untouchable = Some(Untouchable::Immovable { path, why });
    }
    loader.loaded
}

/// The state file in `directory`, if it is intact. This takes no lock and changes nothing.
pub fn peek(directory: &Path) -> Option<StateFile> {
    let bytes = read_regular(&directory.join(STATE)).ok()?;
    match StateFile::decode(&bytes, &Clocks::default()) {
        Decoded::Intact(read) => Some(read.file),
        _ => None,
    }
}

struct Loader<'a> {
    directory: &'a StateDirectory,
    now: &'a Clocks,
    loaded: Loaded,
}

impl Loader<'_> {
    fn read(&self, name: &str) -> Found {
        let bytes = match self.directory.read(name) {
            Ok(Some(bytes)) => bytes,
            Ok(None) => return Found::Flawed(Flaw::Missing, None),
            Err(error) => return Found::Flawed(Flaw::Unreadable(error), None),
        };
        match StateFile::decode(&bytes, self.now) {
            Decoded::Intact(read) => Found::Intact(read),
            Decoded::Newer { version, readable } => {
                let path = self.directory.file(name);
                Found::Newer(Untouchable::Newer { path, version }, readable)
            }
            Decoded::Damaged { damage, readable } => Found::Flawed(Flaw::Damaged(damage), readable),
        }
    }

    /// An error means that a file could not be renamed. What has been read by then is still used.
    fn choose(&mut self) -> io::Result<()> {
        match self.read(STATE) {
            Found::Intact(read) => {
                if self.adopt(read) {
                    self.keep_original("original");
                }
            }
            Found::Newer(why, readable) => self.leave_untouched(why, readable),
            Found::Flawed(flaw, readable) => match self.read(SPARE) {
                Found::Intact(spare) => self.recover(&flaw, spare)?,
                Found::Newer(why, readable) => self.leave_untouched(why, readable),
                Found::Flawed(_, of_spare) => self.start_without_copy(flaw, readable, of_spare)?,
            },
        }
        Ok(())
    }

    /// Returns whether any value was dropped.
    fn adopt(&mut self, Salvaged { file, dropped }: Salvaged) -> bool {
        self.loaded.file = Some(file);
        if dropped.is_empty() {
            return false;
        }
        let (named, others) = dropped.split_at(dropped.len().min(MAX_NAMED_VALUES));
        let mut places = named.join(", ");
        if !others.is_empty() {
            places += &format!(" and {} more", others.len());
        }
        let finding =
            format!("values in the state that this agent cannot read were dropped: {places}");
        self.loaded.notice.findings.push(finding);
        true
    }

    /// The file itself stays until the first write, so that a crash before that loses nothing more.
    fn keep_original(&mut self, label: &str) {
        match self.directory.copy_aside(label, self.now.unix_ms) {
            Ok(kept) => self.loaded.notice.kept = Some(kept),
            Err(error) => {
                self.loaded.notice.findings.push(format!("no copy of it can be kept: {error}"))
            }
        }
    }

    fn set_aside(&mut self, flaw: &Flaw) -> io::Result<()> {
        if !matches!(flaw, Flaw::Missing) {
            self.loaded.notice.kept =
                Some(self.directory.set_aside(STATE, "damaged", self.now.unix_ms)?);
        }
        Ok(())
    }

    /// What can be read is still used, and keeps separated chips out of service.
    fn leave_untouched(&mut self, why: Untouchable, readable: Option<Salvaged>) {
        self.loaded.untouchable = Some(why);
        if let Some(read) = readable {
            self.adopt(read);
        }
    }

    fn recover(&mut self, flaw: &Flaw, spare: Salvaged) -> io::Result<()> {
        let written =
            rfc3339(Timestamp { unix_ms: spare.file.written.unix_ms, ..Default::default() });
        let finding =
            format!("the state was {flaw}, and is recovered from its spare copy of {written}");
        self.loaded.notice.findings.push(finding);
        let dropped_values = self.adopt(spare);
        self.set_aside(flaw)?;
        self.directory.promote_spare()?;
        if dropped_values {
            self.keep_original("original");
        }
        Ok(())
    }

    /// Neither file is intact.
    fn start_without_copy(
        &mut self,
        flaw: Flaw,
        of_state: Option<Salvaged>,
        of_spare: Option<Salvaged>,
    ) -> io::Result<()> {
        if let Flaw::Unreadable(error) = &flaw {
            // The next start may be able to read it.
            let (path, why) = (self.directory.file(STATE), error.to_string());
            self.leave_untouched(Untouchable::Unreadable { path, why }, of_spare);
            return Ok(());
        }
        let has_spare = self.has_written_spare();
        if matches!(flaw, Flaw::Missing) && !has_spare {
            return Ok(());
        }
        let state_is_used = of_state.is_some();
        if let Some(read) = of_state.or(of_spare) {
            self.loaded.notice.findings.push(format!(
                "the state was {flaw}, and has no intact copy, so what can be read is used and may be wrong"
            ));
            self.adopt(read);
        } else {
            self.loaded.notice.findings.push(format!(
                "earlier separations and cordons are lost: the state was {flaw}, and has no intact copy"
            ));
        }
        if state_is_used {
            self.keep_original("damaged");
        } else {
            self.set_aside(&flaw)?;
        }
        if has_spare {
            let previous = self.directory.set_aside(SPARE, "previous", self.now.unix_ms)?;
            self.loaded.notice.kept.get_or_insert(previous);
        }
        Ok(())
    }

    /// A spare that has only padding is no sign of an earlier state.
    fn has_written_spare(&self) -> bool {
        self.directory.file(SPARE).is_file() && !self.directory.holds(SPARE, &[])
    }
}
