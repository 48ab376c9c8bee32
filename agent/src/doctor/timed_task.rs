//! Runs work that may block for ever, as a read from a dead mount does.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, thread};

use thiserror::Error;

/// Added to each limit, so that work with a deadline of its own can say what it was waiting for.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Debug, Error)]
pub enum TaskError {
    #[error("no answer within {}", humantime::format_duration(*.0))]
    Timeout(Duration),
    #[error("the check could not run")]
    NotRun,
    #[error("{0}")]
    Runtime(io::Error),
}

/// Work on a thread of its own. The thread is abandoned if it does not finish in time.
pub struct TimedTask<T> {
    result: mpsc::Receiver<T>,
    started: Instant,
    limit: Duration,
}

impl<T: Send + 'static> TimedTask<T> {
    pub fn start(limit: Duration, work: impl FnOnce() -> T + Send + 'static) -> Self {
        let (sender, result) = mpsc::channel();
        // If the thread cannot be created, the channel closes and `finish` reports that.
        let _ = thread::Builder::new().spawn(move || {
            // The receiver is gone if the work finished too late.
            let _ = sender.send(work());
        });
        Self { result, started: Instant::now(), limit }
    }

    pub fn finish(self) -> Result<T, TaskError> {
        let remaining = (self.limit + GRACE).saturating_sub(self.started.elapsed());
        self.result.recv_timeout(remaining).map_err(|error| match error {
            RecvTimeoutError::Timeout => TaskError::Timeout(self.limit),
            RecvTimeoutError::Disconnected => TaskError::NotRun,
        })
    }
}

/// Runs a future on a runtime of its own, on the calling thread.
pub fn block_on<T>(work: impl Future<Output = T>) -> Result<T, TaskError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(TaskError::Runtime)?;
    let outcome = runtime.block_on(work);
    // A DNS look-up may still be blocked, so do not wait for the runtime's threads.
    runtime.shutdown_background();
    Ok(outcome)
}

/// Like [`block_on`], but gives up after `limit`.
pub fn block_on_within<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, TaskError> {
    let outcome = block_on(async { tokio::time::timeout(limit, work).await })?;
    outcome.map_err(|_| TaskError::Timeout(limit))
}
