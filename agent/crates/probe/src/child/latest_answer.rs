//! Passes the answer of a full health call from a chip's controller worker to its health worker.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use npu_hal::{Error, Health};

#[derive(Default)]
pub struct LatestAnswer {
    answer: Mutex<Option<Result<Health, Error>>>,
    answered: Condvar,
}

impl LatestAnswer {
    fn lock(&self) -> MutexGuard<'_, Option<Result<Health, Error>>> {
        self.answer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Replaces any answer that has not been taken.
    pub fn set(&self, answer: Result<Health, Error>) {
        *self.lock() = Some(answer);
        self.answered.notify_one();
    }

    /// The answer that has come since the last call, or that comes within `limit`.
    pub fn take(&self, limit: Duration) -> Option<Result<Health, Error>> {
        let (mut answer, _) = self
            .answered
            .wait_timeout_while(self.lock(), limit, |answer| answer.is_none())
            .unwrap_or_else(PoisonError::into_inner);
        answer.take()
    }
}
