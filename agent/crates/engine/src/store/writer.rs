//! The store's task. It reads the state at start, has it written, and reports how that goes.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use npu_agent_model::Moment;
use npu_agent_state::{Clocks, PersistedState, StateFile, VERSION};
use npu_hal::Host;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::busy::StoreBusy;
use super::directory::{STATE, StateDirectory, Unopened};
use super::disk::Disk;
use super::load::{Loaded, load};
use super::notice::Notice;
use super::pending::{PendingState, Urgency};
use super::schedule::{Job, Next, Schedule};
use crate::blocking::{BlockingError, BlockingWorker};
use crate::clock::{self, Clock};
use crate::handle::{EngineHandle, Revisions, Written};
use crate::policy::Documents;
use crate::problems::ProblemKind;
use crate::reader::NodeReader;

/// The shortest time between two writes, however urgent.
const PAUSE: Duration = Duration::from_millis(20);

pub struct Store {
    state_file: PathBuf,
    disk: Disk,
    boot_id: String,
    notice: Notice,
}

pub struct Restored {
    pub state: PersistedState,
    pub policy: Documents,
    pub clock: Clock,
}

fn clocks(boot_id: &str) -> Clocks {
    Clocks {
        boot_id: boot_id.to_owned(),
        uptime_ms: clock::uptime().as_millis() as u64,
        unix_ms: clock::unix_time().as_millis() as u64,
    }
}

impl Store {
    /// This blocks, so it must be called before the agent serves.
    pub fn open(state_dir: &Path, host_root: &Path) -> Result<(Self, Restored), StoreBusy> {
        let path = state_dir.to_owned();
        let directory = match StateDirectory::lock(state_dir) {
            Ok(directory) => Some(directory),
            Err(Unopened::HeldBy(holder)) => return Err(StoreBusy { directory: path, holder }),
            // The first write tries again, and reports the error.
            Err(Unopened::Unusable(_)) => None,
        };
        let boot_id = Host::new(host_root).read("/proc/sys/kernel/random/boot_id");
        let boot_id = boot_id.unwrap_or_default().trim().to_owned();
        let clocks = clocks(&boot_id);
        let Loaded { file, notice, untouchable } =
            directory.as_ref().map(|directory| load(directory, &clocks)).unwrap_or_default();
        let (now, state, policy) = match file {
            Some(mut file) => (file.resume(&clocks), file.state, file.policy),
            None => (Moment::default(), PersistedState::default(), Documents::new()),
        };
        let clock = Clock::new(now - Duration::from_millis(clocks.uptime_ms));
        let (state_file, disk) = (path.join(STATE), Disk::new(path, directory, untouchable));
        Ok((Self { state_file, disk, boot_id, notice }, Restored { state, policy, clock }))
    }

    pub async fn run(
        mut self,
        pending: watch::Receiver<PendingState>,
        documents: watch::Receiver<Documents>,
        engine: EngineHandle,
        reader: NodeReader,
    ) -> Result<()> {
        let problem = engine.problems.reporter(ProblemKind::LostState);
        let notice = std::mem::take(&mut self.notice).show(problem, reader.timing.intervals());
        tokio::try_join!(self.keep_writing(pending, documents, engine, reader), notice)?;
        Ok(())
    }

    async fn keep_writing(
        self,
        mut pending: watch::Receiver<PendingState>,
        mut documents: watch::Receiver<Documents>,
        engine: EngineHandle,
        reader: NodeReader,
    ) -> Result<()> {
        let Self { state_file, mut disk, boot_id, .. } = self;
        let mut awaited = engine.awaited.subscribe();
        let mut schedule = Schedule::new(reader.timing.intervals(), Instant::now());
        let worker = BlockingWorker::default();
        let mut job = Job { writes: true, with_spare: false };
        loop {
            let file = job.writes.then(|| {
                let PendingState { revision, state, .. } = &*pending.borrow_and_update();
                schedule.writing(*revision, state.has_clocks(), Instant::now());
                StateFile {
                    version: VERSION,
                    written: clocks(&boot_id),
                    moment: reader.clock.now().at,
                    state: state.clone(),
                    policy: documents.borrow_and_update().clone(),
                }
            });
            let update = move || (disk.update(file, job.with_spare), disk);
            // No later revision can be written before this job returns, so nobody need wait for one.
            let report_hang = |hang: BlockingError| {
                let error = format!("cannot write {}: {hang}", state_file.display());
                report(&engine, Revisions { state: u64::MAX, spare: u64::MAX }, Some(error));
            };
            let outcome;
            (outcome, disk) = worker.run_to_end(update, report_hang).await?;
            schedule.finished(job, outcome.is_err(), Instant::now());
            report(&engine, schedule.attempted, outcome.err().map(|error| error.to_string()));
            if job.writes {
                sleep(PAUSE).await;
            }
            job = next_job(&mut schedule, &mut pending, &mut documents, &mut awaited).await?;
        }
    }
}

async fn next_job(
    schedule: &mut Schedule,
    pending: &mut watch::Receiver<PendingState>,
    documents: &mut watch::Receiver<Documents>,
    awaited: &mut watch::Receiver<Revisions>,
) -> Result<Job> {
    let mut has_new_documents = documents.has_changed()?;
    loop {
        let changes = pending.borrow_and_update().urgency_after(schedule.attempted.state);
        let unwritten = if has_new_documents { Some(Urgency::Immediate) } else { changes };
        let wake = match schedule.next(unwritten, *awaited.borrow_and_update(), Instant::now()) {
            Next::Now(job) => return Ok(job),
            Next::NotBefore(wake) => wake,
        };
        tokio::select! {
            changed = pending.changed() => changed?,
            changed = awaited.changed() => changed?,
            changed = documents.changed() => {
                changed?;
                has_new_documents = true;
            }
            () = sleep_until(wake) => {}
        }
    }
}

/// Tells `status`, the core and all callers who wait.
fn report(engine: &EngineHandle, attempted: Revisions, error: Option<String>) {
    let problem = error.as_ref().map(|why| format!("nothing is being stored: {why}"));
    engine.problems.reporter(ProblemKind::Store).report(problem);
    let new = Written { attempted, error };
    engine.written.send_if_modified(|written| std::mem::replace(written, new.clone()) != new);
}
