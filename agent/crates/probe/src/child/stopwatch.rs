//! Times driver calls. The times are reported in batches, because a message for each call would
//! double what the agent has to read.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use npu_agent_model::Latencies;

#[derive(Default)]
pub struct Stopwatch(Mutex<Latencies>);

impl Stopwatch {
    fn batch(&self) -> MutexGuard<'_, Latencies> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn time<T>(&self, operation: &str, call: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let result = call();
        let took = started.elapsed();
        self.batch().observe(operation, took);
        result
    }

    /// The calls that have returned since this was last called.
    pub fn take(&self) -> Latencies {
        std::mem::take(&mut *self.batch())
    }
}
