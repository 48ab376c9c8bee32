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

    pub fn next(&mut self) -> Duration {
        let delay = self.next.min(self.limit);
        self.next = delay * 2;
        delay
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
