//! The history's task. It follows the engine, which never waits for it, and writes on another thread.

use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use npu_agent_engine::{
    BlockingError, BlockingWorker, Decision, EngineHandle, ProblemKind, ScopedReporter,
};
use npu_agent_model::{HOUR, Moment};
use tokio::sync::Notify;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;
use tokio::time::sleep;

use crate::archive::{self, Archive};
use crate::bucket::Bucket;
use crate::directory::Directory;
use crate::handle::{History, Shared};
use crate::tracker::MAX_CHIPS;

/// Writes of pods, harmless codes and counts. Other new entries are written at once.
const WRITE_BURST: u32 = 10;
const WRITE_INTERVAL: Duration = Duration::from_secs(10);
const SWEEP_INTERVAL: Duration = HOUR.saturating_mul(6);

impl History {
    /// Call this before the engine runs, so that it misses no decision.
    pub fn keep(&self, engine: EngineHandle) -> impl Future<Output = Result<()>> + use<> {
        let shared = self.0.clone();
        let decisions = self.is_stored().then(|| shared.reader.decisions());
        async move {
            let stored = async {
                match shared.state_dir.as_deref().zip(decisions) {
                    Some((state_dir, decisions)) => {
                        store(&shared, state_dir, decisions, &engine).await
                    }
                    None => pending().await,
                }
            };
            // The recorder goes first, so that a fault's recording has the latest readings.
            tokio::try_join!(biased; copy_readings(&shared), stored)?;
            Ok(())
        }
    }
}

async fn copy_readings(shared: &Shared) -> Result<()> {
    let reader = &shared.reader;
    let mut readings = reader.readings.clone();
    loop {
        readings.changed().await?;
        let (snapshot, timing, now) =
            (reader.current(), reader.current_timing(), reader.clock.now());
        shared.recorder().copy(&snapshot, &readings.borrow_and_update(), &timing, now.at);
    }
}

async fn store(
    shared: &Shared,
    state_dir: &Path,
    decisions: Receiver<Arc<Decision>>,
    engine: &EngineHandle,
) -> Result<()> {
    let writer = Writer::new(shared, state_dir, engine);
    let (directory, now) = (Directory::within(state_dir), shared.reader.clock.now().at);
    let resume = move || archive::resume(&directory, now);
    let files = writer.worker.run_to_end(resume, |hang| writer.report_hang(hang)).await?;
    shared.tracker().resume(files);
    shared.resumed.send_replace(true);
    let changed = Notify::new();
    tokio::try_join!(biased; follow(shared, decisions, &changed, engine), writer.run(&changed))?;
    Ok(())
}

async fn follow(
    shared: &Shared,
    mut decisions: Receiver<Arc<Decision>>,
    changed: &Notify,
    engine: &EngineHandle,
) -> Result<()> {
    let too_many = engine.problems.scoped(ProblemKind::History);
    let mut has_missed = false;
    loop {
        let decision = match decisions.recv().await {
            Ok(decision) => decision,
            Err(RecvError::Lagged(_)) => {
                has_missed = true;
                continue;
            }
            Err(closed) => return Err(closed.into()),
        };
        let mut tracker = shared.tracker();
        let before = tracker.context.revision;
        if std::mem::take(&mut has_missed) {
            tracker.note_gap(decision.now);
        }
        tracker.follow(&decision, &shared.recorder());
        if tracker.context.revision != before {
            changed.notify_one();
        }
        let problem = || format!("only the first {MAX_CHIPS} devices have a history");
        too_many.report((decision.snapshot.chips.len() > MAX_CHIPS).then(problem));
    }
}

struct Writer<'a> {
    shared: &'a Shared,
    state_dir: &'a Path,
    engine: &'a EngineHandle,
    worker: BlockingWorker,
    failure: ScopedReporter,
    damage: ScopedReporter,
    damage_shown_until: Option<Moment>,
    writes: Bucket,
    /// The revision that the last write was for.
    attempted: u64,
    /// Set if that write failed.
    retry: Option<Moment>,
    next_sweep: Moment,
}

impl<'a> Writer<'a> {
    fn new(shared: &'a Shared, state_dir: &'a Path, engine: &'a EngineHandle) -> Self {
        Self {
            shared,
            state_dir,
            engine,
            worker: BlockingWorker::default(),
            failure: engine.problems.scoped(ProblemKind::History),
            damage: engine.problems.scoped(ProblemKind::History),
            damage_shown_until: None,
            writes: Bucket::new(WRITE_BURST, WRITE_INTERVAL),
            attempted: 0,
            retry: None,
            next_sweep: shared.reader.clock.now().at,
        }
    }

    async fn run(mut self, changed: &Notify) -> Result<()> {
        let reader = &self.shared.reader;
        let mut stopping = self.engine.stop_signal();
        let mut not_before = reader.clock.now().at;
        while !*stopping.borrow_and_update() {
            let now = reader.clock.now().at;
            if self.damage_shown_until.take_if(|until| *until <= now).is_some() {
                self.damage.report(None);
            }
            let due = self.next_write(now).max(not_before);
            if due <= now {
                self.write().await?;
                not_before = reader.clock.now().at + reader.timing.poll_interval;
                continue;
            }
            let wake = self.damage_shown_until.map_or(due, |until| until.min(due));
            tokio::select! {
                () = changed.notified() => {}
                () = sleep(wake.since(now)) => {}
                stopped = stopping.changed() => stopped?,
            }
        }
        // This lets the last decisions reach the tracker.
        self.engine.ping().await?;
        self.write().await?;
        drop(stopping);
        pending().await
    }

    fn next_write(&self, now: Moment) -> Moment {
        let context = &self.shared.tracker().context;
        if let Some(retry) = self.retry {
            retry
        } else if context.urgent_revision > self.attempted {
            now
        } else if context.revision > self.attempted {
            now + self.writes.wait(now)
        } else {
            self.next_sweep
        }
    }

    async fn write(&mut self) -> Result<()> {
        let Self { shared, state_dir, .. } = *self;
        let (now, intervals) = (shared.reader.clock.now(), shared.reader.timing.intervals());
        // The directory may belong to another agent by now, or its disk may be failing. The store's
        // own problem says that nothing is being stored.
        if shared.reader.has_problem(ProblemKind::Store) {
            self.failure.report(None);
            self.retry = Some(now.at + intervals.store_check);
            return Ok(());
        }
        let (additions, owners, revision) = {
            let tracker = shared.tracker();
            (tracker.additions(), tracker.owners(), tracker.context.revision)
        };
        let (path, sweep) = (state_dir.to_owned(), now.at >= self.next_sweep);
        let update = move || Archive::new(&path, now).update(&additions, &owners, sweep);
        let outcome = self.worker.run_to_end(update, |hang| self.report_hang(hang)).await?;

        let now = shared.reader.clock.now().at;
        shared.tracker().note_outcome(&outcome, revision, now);
        self.writes.take(now);
        self.attempted = revision;
        self.retry = outcome.error.is_some().then(|| now + intervals.store_check);
        if sweep {
            self.next_sweep = now + SWEEP_INTERVAL;
        }
        self.failure.report(outcome.error.map(|why| format!("history is not being stored: {why}")));
        if outcome.damaged_lines > 0 {
            self.damage_shown_until = Some(now + intervals.keep_state_notice);
            self.damage.report(Some(format!(
                "the history was damaged, and has lost {} of its lines; `npu-agent history` says for which chips",
                outcome.damaged_lines
            )));
        }
        Ok(())
    }

    fn report_hang(&self, hang: BlockingError) {
        self.failure.report(Some(format!("history is not being stored: {hang}")));
    }
}
