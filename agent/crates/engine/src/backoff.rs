//! The delay before a retry.

use std::time::Duration;

/// Delays that double up to a limit.
pub struct Backoff {
    first: Duration,
    limit: Duration,
    next: Duration,
}

impl Backoff {
    pub fn new(first: Duration, limit: Duration) -> Self {
        Self { first, limit, next: first }
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = self.next.min(self.limit);
        self.next = delay * 2;
        delay
    }

    /// Half to all of the next delay, so that nodes do not all return at once.
    pub fn jittered(&mut self) -> Duration {
        self.next_delay().mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
