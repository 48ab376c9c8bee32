//! Keeps the Events that wait for the API server in a file, so that they outlast the agent.
//!
//! The file exists only while Events wait. One that the API server takes at once is never written.
//! Nor is a report, which the next agent makes again if its reason lasts.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Result, anyhow};
use npu_agent_api::GATHER;
use npu_agent_engine::{
    BlockingWorker, EngineHandle, ProblemKind, ProblemReporter, atomic_file, text_file,
};
use tokio::time::sleep;
use tracing::warn;

use crate::event::PendingEvent;
use crate::event_queue::EventQueue;

const NAME: &str = "events.json";
const DISK_TIMEOUT: Duration = Duration::from_secs(2);

pub struct EventFile {
    path: PathBuf,
    worker: BlockingWorker,
    /// What the file holds. `None` if that is not known.
    stored: Option<Vec<PendingEvent>>,
}

impl EventFile {
    pub async fn open(state_dir: &Path) -> Self {
        let path = state_dir.join(NAME);
        let worker = BlockingWorker::new(DISK_TIMEOUT);
        let stored = read(&worker, path.clone()).await.inspect_err(|error| {
            warn!(file = %path.display(), why = error.to_string(), "earlier Events are lost");
        });
        Self { path, worker, stored: stored.ok() }
    }

    pub fn events(&self) -> &[PendingEvent] {
        self.stored.as_deref().unwrap_or_default()
    }

    /// Writes each change of the queue, with at least `pause` between two writes, and once more
    /// when the agent stops.
    pub async fn follow(
        mut self,
        queue: &EventQueue,
        pause: Duration,
        engine: &EngineHandle,
    ) -> Result<Infallible> {
        let problem = engine.problems.reporter(ProblemKind::Events);
        let mut stopping = engine.stop_signal();
        let mut queued = queue.subscribe();
        let keep_writing = async {
            loop {
                sleep(GATHER).await;
                let events = without_reports(&queued.borrow_and_update());
                if self.stored.as_ref() == Some(&events) {
                    problem.report(None);
                    queued.changed().await?;
                } else {
                    self.store(events, &problem).await;
                    sleep(pause).await;
                }
            }
        };
        tokio::select! {
            ended = keep_writing => return ended,
            _ = stopping.wait_for(|stopping| *stopping) => {}
        }
        let events = without_reports(&queued.borrow());
        self.store(events, &problem).await;
        drop(stopping);
        std::future::pending().await
    }

    async fn store(&mut self, events: Vec<PendingEvent>, problem: &ProblemReporter) {
        let (path, to_write) = (self.path.clone(), events.clone());
        let written = self.worker.run(move || write(&path, &to_write)).await;
        match written.unwrap_or_else(|late| Err(late.into())) {
            Ok(()) => self.stored = Some(events),
            // With nothing to keep, there is nothing that a restart could lose.
            Err(_) if events.is_empty() => self.stored = Some(events),
            Err(error) => problem.report(Some(format!(
                "a restart would lose the Events that wait: cannot write {}: {error}",
                self.path.display()
            ))),
        }
    }
}

fn without_reports(events: &[PendingEvent]) -> Vec<PendingEvent> {
    events.iter().filter(|event| !event.is_report()).cloned().collect()
}

async fn read(worker: &BlockingWorker, path: PathBuf) -> Result<Vec<PendingEvent>> {
    let contents = worker.run(move || text_file::read(&path)).await?;
    match contents.map_err(|error| anyhow!("{error}"))? {
        Some(text) => Ok(serde_json::from_str(&text)?),
        None => Ok(Vec::new()),
    }
}

fn write(path: &Path, events: &[PendingEvent]) -> io::Result<()> {
    if events.is_empty() {
        return fs::remove_file(path);
    }
    atomic_file::replace(path, &serde_json::to_vec(events)?, 0o600, &format!("{NAME}."))
}
