//! The state directory of an agent that has stopped, for `cleanup`.

use std::path::Path;

use anyhow::{Context, bail};
use npu_agent_state::{Clocks, Decoded, PersistedState, StateFile};

use super::directory::{HOLDER, SPARE, STATE, StateDirectory, Unopened};

/// The Events that wait for the API server. The cluster's writer keeps them beside the state.
const EVENTS: &str = "events.json";

/// The directory is locked, so that no agent starts.
pub struct Leftovers {
    directory: StateDirectory,
}

impl Leftovers {
    /// `None` if the directory does not exist.
    pub fn claim(path: &Path) -> anyhow::Result<Option<Self>> {
        let unusable = || format!("cannot use {}", path.display());
        if !path.try_exists().with_context(unusable)? {
            return Ok(None);
        }
        match StateDirectory::lock_anonymously(path) {
            Ok(directory) => Ok(Some(Self { directory })),
            Err(Unopened::HeldBy(holder)) => bail!("{holder} is running; stop it first"),
            Err(Unopened::Unusable(error)) => Err(error).with_context(unusable),
        }
    }

    /// What an agent that started here would know. No file is changed.
    pub fn state(&self) -> anyhow::Result<PersistedState> {
        let mut from_damaged = None;
        for name in [STATE, SPARE] {
            let unreadable = || format!("cannot read {}", self.directory.file(name).display());
            let Some(bytes) = self.directory.read(name).with_context(unreadable)? else { continue };
            match StateFile::decode(&bytes, &Clocks::default()) {
                Decoded::Intact(read) | Decoded::Newer { readable: Some(read), .. } => {
                    return Ok(read.file.state);
                }
                Decoded::Newer { readable, .. } | Decoded::Damaged { readable, .. } => {
                    from_damaged = from_damaged.or(readable);
                }
            }
        }
        Ok(from_damaged.map(|read| read.file.state).unwrap_or_default())
    }

    /// Whether a file of this name is one of the agent's.
    pub fn includes(name: &str) -> bool {
        let is_or_extends = |file| name == file || name.starts_with(&format!("{file}."));
        name == HOLDER || is_or_extends(STATE) || is_or_extends(EVENTS)
    }
}
