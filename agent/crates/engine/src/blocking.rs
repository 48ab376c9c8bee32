//! Runs file work on another thread. A call on a dead mount may never return, and the runtime's
//! one thread also serves kubelet.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use thiserror::Error;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
pub enum BlockingError {
    #[error("the file system has not answered for {}", humantime::format_duration(*.0))]
    TimedOut(Duration),
    #[error("the work ended without a result")]
    Aborted,
}

impl From<BlockingError> for io::Error {
    fn from(error: BlockingError) -> Self {
        match error {
            BlockingError::TimedOut(_) => Self::new(io::ErrorKind::TimedOut, error),
            BlockingError::Aborted => Self::other(error),
        }
    }
}

/// Runs one job at a time, in the order of the calls. Clones share that queue, so a dead mount
/// costs one thread however often the owner tries. An idle worker has no thread.
///
/// A job that has begun cannot be cancelled. It may take effect after its caller has given up, but
/// always before the next job begins.
#[derive(Clone, Debug)]
pub struct BlockingWorker {
    turn: Arc<Mutex<()>>,
    limit: Duration,
}

impl Default for BlockingWorker {
    fn default() -> Self {
        Self::new(Self::USUAL_LIMIT)
    }
}

impl BlockingWorker {
    pub const USUAL_LIMIT: Duration = Duration::from_secs(5);

    pub fn new(limit: Duration) -> Self {
        Self { turn: Arc::default(), limit }
    }

    /// Gives up after the limit, which includes the wait for earlier jobs. A job that has not begun
    /// by then never does.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, BlockingError> {
        let outcome = timeout(self.limit, self.run_in_turn(job)).await;
        outcome.unwrap_or(Err(BlockingError::TimedOut(self.limit)))
    }

    /// Waits for as long as the job takes, and calls `on_late` if that is longer than the limit.
    /// This suits a task that has nothing else to do, and that reports the delay as a problem.
    pub async fn run_to_end<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
        on_late: impl FnOnce(BlockingError),
    ) -> Result<T, BlockingError> {
        let mut running = pin!(self.run_in_turn(job));
        if let Ok(outcome) = timeout(self.limit, &mut running).await {
            return outcome;
        }
        on_late(BlockingError::TimedOut(self.limit));
        running.await
    }

    async fn run_in_turn<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, BlockingError> {
        let turn = self.turn.clone().lock_owned().await;
        // The thread owns the turn, since it goes on after its caller has given up.
        let thread = spawn_blocking(move || {
            let _turn = turn;
            job()
        });
        thread.await.map_err(|_| BlockingError::Aborted)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    const LIMIT: Duration = Duration::from_millis(20);

    #[tokio::test]
    async fn no_job_begins_behind_a_stuck_one_and_the_worker_recovers_when_that_returns() {
        let worker = BlockingWorker::new(LIMIT);
        let (release, released) = mpsc::channel::<()>();
        let stuck = worker.run(move || released.recv()).await;
        assert_eq!(stuck, Err(BlockingError::TimedOut(LIMIT)));

        let (begin, began) = mpsc::channel();
        assert!(worker.clone().run(move || begin.send(())).await.is_err());
        drop(release);
        assert_eq!(worker.run_to_end(|| 7, |_| {}).await, Ok(7));
        assert!(began.recv().is_err());
    }

    #[tokio::test]
    async fn a_late_job_is_reported_and_its_result_still_arrives() {
        let (report, reported) = mpsc::channel();
        let worker = BlockingWorker::new(LIMIT);
        let job = move || reported.recv().unwrap();
        let outcome = worker.run_to_end(job, |error| report.send(error).unwrap()).await;
        assert_eq!(outcome, Ok(BlockingError::TimedOut(LIMIT)));
    }
}
