//! Keeps the core's memory on disk. A disk that fails never stops the agent serving.

mod folder;
mod format;
#[cfg(test)]
mod fuzz;
pub mod handover;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use folder::{Folder, Unopened};
pub use folder::{Leftovers, STATE};
use format::{State, VERSION};
use npu_hal::Host;
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::clock::{self, Clock};
use crate::config::Settings;
use npu_agent_model::{Clocks, Input, PersistedState, Moment};
use crate::engine::EngineHandle;
use crate::policy::Documents;
use crate::reader::{ProblemKind, NodeReader, Written};

/// A power cut costs a release clock no more than this.
const HEARTBEAT: Duration = Duration::from_secs(600);
/// A storm of faults is written no more often than this.
const PAUSE: Duration = Duration::from_millis(20);

pub struct Store {
    /// Or else why nothing may be written.
    folder: Result<Arc<Folder>, String>,
    /// Keeps the lock when the folder may not be written.
    held: Option<Arc<Folder>>,
    path: PathBuf,
    boot_id: String,
    /// What became of a state that could not be used.
    damage: Option<String>,
}

pub struct Restored {
    pub memory: PersistedState,
    pub policy: Documents,
    pub clock: Clock,
}

impl Store {
    /// The error says who else has the folder.
    pub fn open(settings: &Settings) -> Result<(Self, Restored), String> {
        let path = settings.state_dir.display();
        let folder = match Folder::lock(&settings.state_dir) {
            Ok(folder) => Ok(Arc::new(folder)),
            Err(Unopened::HeldBy(holder)) => {
                return Err(format!("waiting for {path}, which {holder} holds"));
            }
            Err(Unopened::Unusable(error)) => Err(format!("cannot use {path}: {error}")),
        };
        let boot_id = Host::new(&settings.host_root)
            .read("/proc/sys/kernel/random/boot_id")
            .unwrap_or_default();
        let mut store = Self {
            held: folder.clone().ok(),
            folder,
            path: settings.state_dir.clone(),
            boot_id: boot_id.trim().to_owned(),
            damage: None,
        };
        let state = store.load();
        let clocks = store.clocks();
        let (now, memory, policy) = state.map_or_else(Default::default, |mut state| {
            (state.resume(&clocks), state.memory, state.policy)
        });
        let at_boot: Moment = now - Duration::from_millis(clocks.uptime_ms);
        Ok((store, Restored { memory, policy, clock: Clock::new(at_boot) }))
    }

    fn clocks(&self) -> Clocks {
        let milliseconds = |span: Duration| span.as_millis() as u64;
        Clocks {
            boot_id: self.boot_id.clone(),
            uptime_ms: milliseconds(clock::uptime()),
            unix_ms: milliseconds(clock::unix_time()),
        }
    }

    fn load(&mut self) -> Option<State> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let folder = self.folder.clone().ok()?;
        let file = folder.state_file();
        let file = file.display();
        let bytes = folder.read().unwrap_or_else(|error| {
            self.folder = Err(format!("cannot read {file}, so it is left as it is: {error}"));
            None
        })?;
        let state = serde_json::from_slice::<State>(&bytes);
        match (serde_json::from_slice(&bytes), &state) {
            // What can be read of it still keeps separated chips out.
            (Ok(Versioned { version }), _) if version > VERSION => {
                self.folder = Err(format!(
                    "{file} is of a newer version ({version}), so it is left as it is"
                ));
            }
            (_, Err(damage)) => match folder.set_aside(self.clocks().unix_ms) {
                Ok(aside) => {
                    let aside = aside.display();
                    self.damage = Some(format!(
                        "earlier separations and cordons are lost: the state was damaged ({damage}), and is kept as {aside}"
                    ));
                }
                Err(error) => {
                    self.folder = Err(format!(
                        "{file} is damaged ({damage}), and cannot be set aside: {error}"
                    ))
                }
            },
            (_, Ok(_)) => {}
        }
        state.ok()
    }

    /// A folder that could not be made at start may be by now. A state in it is not ours to replace.
    fn try_folder_again(&mut self) {
        if let Some(folder) =
            Folder::lock(&self.path).ok().filter(|it| matches!(it.read(), Ok(None))).map(Arc::new)
        {
            (self.held, self.folder) = (Some(folder.clone()), Ok(folder));
        }
    }

    async fn write(&mut self, state: State) -> Result<(), String> {
        if self.held.is_none() {
            self.try_folder_again();
        }
        let folder = self.folder.clone()?;
        let file = folder.state_file();
        let write = move || anyhow::Ok(folder.write(&serde_json::to_vec(&state)?)?);
        let written =
            tokio::task::spawn_blocking(write).await.unwrap_or_else(|error| Err(error.into()));
        written.map_err(|error| format!("cannot write {}: {error}", file.display()))
    }

    pub async fn keep(
        mut self,
        mut memory: watch::Receiver<(u64, PersistedState)>,
        mut policy: watch::Receiver<Documents>,
        engine: EngineHandle,
        reader: NodeReader,
    ) -> Result<()> {
        reader.notice(ProblemKind::LostState, self.damage.clone());
        loop {
            let (revision, latest) = memory.borrow_and_update().clone();
            let heartbeat = latest.has_clocks();
            let policy_now = policy.borrow_and_update().clone();
            let (written, moment) = (self.clocks(), reader.clock.now().at);
            let result = self
                .write(State {
                    version: VERSION,
                    written,
                    moment,
                    memory: latest,
                    policy: policy_now,
                })
                .await;
            let error = result.clone().err();
            reader.notice(
                ProblemKind::Store,
                error.as_ref().map(|why| format!("nothing is being stored: {why}")),
            );
            engine.send([Input::Stored(result.map(|()| revision))]).await;
            reader.written.send_replace(Written { revision, error: error.clone() });
            sleep(PAUSE).await;
            tokio::select! {
                changed = memory.changed() => changed?,
                changed = policy.changed() => changed?,
                () = sleep(reader.timing.poll_interval * 5), if error.is_some() => {}
                () = sleep(HEARTBEAT), if heartbeat => {}
            }
        }
    }
}
