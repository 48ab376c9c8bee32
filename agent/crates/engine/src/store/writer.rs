//! Reads the state file at start, and writes it after each change.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use npu_agent_model::{Input, Moment};
use npu_agent_state::{Clocks, PersistedState, StateFile, VERSION};
use npu_hal::Host;
use serde::Deserialize;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::busy::StoreBusy;
use super::directory::{StateDirectory, Unopened};
use crate::clock::{self, Clock};
use crate::handle::{EngineHandle, Written};
use crate::policy::Documents;
use crate::problems::ProblemKind;
use crate::reader::NodeReader;

/// A state with running timers is written at least this often, which bounds the time that they
/// lose in a power cut.
const HEARTBEAT: Duration = Duration::from_secs(600);
/// The shortest time between two writes, as in a storm of faults.
const PAUSE: Duration = Duration::from_millis(20);

pub struct Store {
    path: PathBuf,
    /// The locked directory. It stays locked even while it may not be written.
    directory: Option<Arc<StateDirectory>>,
    /// Why nothing may be written.
    unwritable: Option<String>,
    boot_id: String,
    /// What became of a state file that could not be used.
    damage: Option<String>,
}

pub struct Restored {
    pub state: PersistedState,
    pub policy: Documents,
    pub clock: Clock,
}

impl Store {
    pub fn open(state_dir: &Path, host_root: &Path) -> Result<(Self, Restored), StoreBusy> {
        let path = state_dir.to_owned();
        let (directory, unwritable) = match StateDirectory::lock(state_dir) {
            Ok(directory) => (Some(Arc::new(directory)), None),
            Err(Unopened::HeldBy(holder)) => return Err(StoreBusy { directory: path, holder }),
            Err(Unopened::Unusable(error)) => {
                (None, Some(format!("cannot use {}: {error}", path.display())))
            }
        };
        let boot_id = Host::new(host_root).read("/proc/sys/kernel/random/boot_id");
        let boot_id = boot_id.unwrap_or_default().trim().to_owned();
        let mut store = Self { path, directory, unwritable, boot_id, damage: None };
        let file = store.load();
        let clocks = store.clocks();
        let (now, state, policy) = match file {
            Some(mut file) => (file.resume(&clocks), file.state, file.policy),
            None => (Moment::default(), PersistedState::default(), Documents::new()),
        };
        let clock = Clock::new(now - Duration::from_millis(clocks.uptime_ms));
        Ok((store, Restored { state, policy, clock }))
    }

    fn clocks(&self) -> Clocks {
        Clocks {
            boot_id: self.boot_id.clone(),
            uptime_ms: clock::uptime().as_millis() as u64,
            unix_ms: clock::unix_time().as_millis() as u64,
        }
    }

    fn load(&mut self) -> Option<StateFile> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let directory = self.directory.clone()?;
        let path = directory.state_file();
        let path = path.display();
        let bytes = match directory.read() {
            Ok(bytes) => bytes?,
            Err(error) => {
                self.unwritable =
                    Some(format!("cannot read {path}, so it is left as it is: {error}"));
                return None;
            }
        };
        let file = serde_json::from_slice::<StateFile>(&bytes);
        if let Ok(Versioned { version }) = serde_json::from_slice(&bytes)
            && version > VERSION
        {
            // What can be read of it is still used, and keeps separated chips out of service.
            self.unwritable =
                Some(format!("{path} is of a newer version ({version}), so it is left as it is"));
        } else if let Err(damage) = &file {
            match directory.set_aside(self.clocks().unix_ms) {
                Ok(kept) => {
                    self.damage = Some(format!(
                        "earlier separations and cordons are lost: the state was damaged ({damage}), and is kept as {}",
                        kept.display()
                    ));
                }
                Err(error) => {
                    self.unwritable = Some(format!(
                        "{path} is damaged ({damage}), and cannot be set aside: {error}"
                    ));
                }
            }
        }
        file.ok()
    }

    /// A directory that could not be created at start may be usable by now. If it holds a state,
    /// this agent has not read it and must not replace it.
    fn retry_directory(&mut self) {
        if let Ok(directory) = StateDirectory::lock(&self.path)
            && matches!(directory.read(), Ok(None))
        {
            self.directory = Some(Arc::new(directory));
            self.unwritable = None;
        }
    }

    async fn write(&mut self, file: StateFile) -> Result<()> {
        if self.directory.is_none() {
            self.retry_directory();
        }
        if let Some(why) = &self.unwritable {
            return Err(anyhow!("{why}"));
        }
        let directory = self.directory.clone().context("the state directory is not open")?;
        let path = directory.state_file();
        let write = move || anyhow::Ok(directory.write(&serde_json::to_vec(&file)?)?);
        let written = spawn_blocking(write).await.unwrap_or_else(|error| Err(error.into()));
        written.map_err(|error| anyhow!("cannot write {}: {error}", path.display()))
    }

    pub async fn run(
        mut self,
        mut states: watch::Receiver<(u64, PersistedState)>,
        mut documents: watch::Receiver<Documents>,
        engine: EngineHandle,
        reader: NodeReader,
    ) -> Result<()> {
        engine.problems.reporter(ProblemKind::LostState).report(self.damage.clone());
        let problem = engine.problems.reporter(ProblemKind::Store);
        loop {
            let (revision, state) = states.borrow_and_update().clone();
            let needs_heartbeat = state.has_clocks();
            let file = StateFile {
                version: VERSION,
                written: self.clocks(),
                moment: reader.clock.now().at,
                state,
                policy: documents.borrow_and_update().clone(),
            };
            let error = self.write(file).await.err().map(|error| error.to_string());
            let failed = error.is_some();
            problem.report(error.as_ref().map(|why| format!("nothing is being stored: {why}")));
            engine.send([Input::Stored(error.clone().map_or(Ok(revision), Err))]).await;
            engine.written.send_replace(Written { revision, error });
            sleep(PAUSE).await;
            tokio::select! {
                changed = states.changed() => changed?,
                changed = documents.changed() => changed?,
                () = sleep(reader.timing.intervals().store_retry), if failed => {}
                () = sleep(HEARTBEAT), if needs_heartbeat => {}
            }
        }
    }
}
