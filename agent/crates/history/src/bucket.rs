//! A token bucket.

use std::time::Duration;

use npu_agent_model::Moment;

pub struct Bucket {
    burst: u32,
    interval: Duration,
    /// When it is full again.
    full_at: Option<Moment>,
}

impl Bucket {
    /// It allows `burst` at once, and then one for each `interval`.
    pub fn new(burst: u32, interval: Duration) -> Self {
        Self { burst, interval, full_at: None }
    }

    /// How long it takes until there is a token.
    pub fn wait(&self, now: Moment) -> Duration {
        let until_full = self.full_at.map_or(Duration::ZERO, |full_at| full_at.since(now));
        until_full.saturating_sub(self.interval * (self.burst - 1))
    }

    /// Returns whether there was a token.
    pub fn take(&mut self, now: Moment) -> bool {
        let has_token = self.wait(now).is_zero();
        if has_token {
            self.full_at = Some(self.full_at.unwrap_or(now).max(now) + self.interval);
        }
        has_token
    }
}
