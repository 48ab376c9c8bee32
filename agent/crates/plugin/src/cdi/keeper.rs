//! Keeps the CDI specs on disk in step with the snapshot, for the device plugin and for DRA.
//!
//! The files stay when the agent stops, since kubelet asks for the same names whenever it restarts
//! a container.
#![expect(clippy::disallowed_methods, reason = "its file work runs on its worker")]

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use npu_agent_engine::{
    BlockingError, BlockingWorker, EngineHandle, NodeReader, ProblemKind, ProblemReporter,
};
use npu_agent_model::Snapshot;
use thiserror::Error;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::spec::Spec;
use crate::channel::send_if_changed;
use crate::config::PluginConfig;

/// Why a runtime would not find a device.
#[derive(Clone, Debug, PartialEq, Error)]
pub enum SpecError {
    #[error("{0}")]
    WriteFailed(String),
    #[error("{device} of {owner} is missing")]
    DeviceMissing { device: String, owner: String },
    #[error("{0} is not in the CDI spec yet")]
    NotListed(String),
}

/// Whether a runtime would find each of [`SpecFile::keys`]. A key is absent until it has been tried.
pub type Availability = BTreeMap<String, Result<(), SpecError>>;

/// One file that should exist.
#[derive(Clone, PartialEq)]
pub struct SpecFile {
    pub path: PathBuf,
    pub spec: Result<Spec, SpecError>,
    /// What the file serves: the ids of its devices, or the UID of its claim.
    pub keys: Vec<String>,
    pub fallback: Fallback,
}

/// Whether the file that is already on disk will do, if the new spec cannot be built or written.
#[derive(Clone, Copy, PartialEq)]
pub enum Fallback {
    Never,
    /// It will do for the devices that it names, if it is still what this process last wrote.
    LastWritten,
    /// It will do, whoever wrote it.
    AnyFile,
}

/// Says which files a snapshot calls for.
type WantedFiles = fn(&Snapshot, &PluginConfig) -> Vec<SpecFile>;

/// The spec that was last written to each file whose fallback is [`Fallback::LastWritten`].
type Written = BTreeMap<PathBuf, Spec>;

#[derive(Clone)]
pub struct SpecKeeper {
    wanted_files: WantedFiles,
    config: Arc<PluginConfig>,
    reader: NodeReader,
    problem: ProblemReporter,
    /// It keeps the order of its jobs, so that an older snapshot cannot undo the work of a newer one.
    worker: BlockingWorker,
    written: Arc<Mutex<Written>>,
    availability: watch::Sender<Availability>,
}

/// The result of one attempt to write every file.
struct Pass {
    availability: Availability,
    last_write_error: Option<String>,
}

impl SpecKeeper {
    pub fn new(
        wanted_files: WantedFiles,
        config: Arc<PluginConfig>,
        engine: &EngineHandle,
        reader: &NodeReader,
    ) -> Self {
        Self {
            wanted_files,
            config,
            reader: reader.clone(),
            problem: engine.problems.reporter(ProblemKind::Cdi),
            worker: BlockingWorker::default(),
            written: Arc::default(),
            availability: watch::Sender::default(),
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<Availability> {
        self.availability.subscribe()
    }

    /// Writes the files when the wanted specs change. It also checks them at an interval, since
    /// another program may remove or change one.
    pub async fn reconcile_specs(self) -> Infallible {
        let interval = self.reader.timing.intervals().cdi_specs_check;
        let mut snapshots = self.reader.snapshot.clone();
        let mut tried = Vec::<SpecFile>::new();
        let mut next_check = Instant::now();
        loop {
            let snapshot = snapshots.borrow_and_update().clone();
            let wanted = (self.wanted_files)(&snapshot, &self.config);
            if wanted != tried || next_check <= Instant::now() {
                tried.clone_from(&wanted);
                // Meanwhile the devices keep their availability, since the disk may only be busy.
                let late = |error| self.problem.report(Some(self.describe_delay(error)));
                let _ = self.worker.run_to_end(self.write_job(wanted), late).await;
                next_check = Instant::now() + interval;
            }
            tokio::select! {
                Ok(()) = snapshots.changed() => {}
                () = sleep_until(next_check) => {}
            }
        }
    }

    /// Writes the files of the current snapshot now.
    pub async fn sync(&self) -> Availability {
        let wanted = (self.wanted_files)(&self.reader.current(), &self.config);
        let keys: Vec<_> = wanted.iter().flat_map(|file| file.keys.clone()).collect();
        self.worker.run(self.write_job(wanted)).await.unwrap_or_else(|error| {
            let failure = SpecError::WriteFailed(self.describe_delay(error));
            keys.into_iter().map(|key| (key, Err(failure.clone()))).collect()
        })
    }

    /// The keeper never removes a file by itself. A pod may still use one that the snapshot does
    /// not call for, as after the state file is lost.
    pub async fn remove(&self, path: PathBuf) -> Result<()> {
        let remove_file = move || match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", path.display())),
        };
        self.worker.run(remove_file).await.context("cannot remove a CDI spec")?
    }

    /// The job publishes its own result, which may come after its caller has given up.
    fn write_job(&self, files: Vec<SpecFile>) -> impl FnOnce() -> Availability + Send + use<> {
        let keeper = self.clone();
        move || {
            let mut written = keeper.written.lock().unwrap_or_else(PoisonError::into_inner);
            let pass = write_all(&files, &mut written);
            keeper.problem.report(pass.last_write_error);
            send_if_changed(&keeper.availability, pass.availability.clone());
            pass.availability
        }
    }

    fn describe_delay(&self, error: BlockingError) -> String {
        format!("cannot write the CDI specs in {}: {error}", self.config.cdi_dir.display())
    }
}

fn write_all(files: &[SpecFile], written: &mut Written) -> Pass {
    let mut availability = Availability::new();
    let mut last_write_error = None;
    for file in files {
        let result = write_one(file, written);
        if let Err(SpecError::WriteFailed(why)) = &result {
            last_write_error = Some(why.clone());
        }
        let still_served = if result.is_err() { served_by_old_file(file, written) } else { vec![] };
        for key in &file.keys {
            let found = if still_served.contains(&key.as_str()) { Ok(()) } else { result.clone() };
            availability.insert(key.clone(), found);
        }
    }
    Pass { availability, last_write_error }
}

fn write_one(file: &SpecFile, written: &mut Written) -> Result<(), SpecError> {
    let spec = file.spec.as_ref().map_err(SpecError::clone)?;
    spec.write(&file.path).map_err(|error| SpecError::WriteFailed(format!("{error:#}")))?;
    if file.fallback == Fallback::LastWritten {
        written.insert(file.path.clone(), spec.clone());
    }
    Ok(())
}

/// The keys that the file on disk serves, though it could not be brought up to date.
fn served_by_old_file<'a>(file: &'a SpecFile, written: &'a Written) -> Vec<&'a str> {
    match file.fallback {
        Fallback::LastWritten => match written.get(&file.path) {
            Some(old) if old.is_at(&file.path) => old.names().collect(),
            _ => Vec::new(),
        },
        Fallback::AnyFile if file.path.is_file() => file.keys.iter().map(String::as_str).collect(),
        Fallback::AnyFile | Fallback::Never => Vec::new(),
    }
}
