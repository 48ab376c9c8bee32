//! When a watch, or a periodic read, tries again after a failure.
//!
//! An outage breaks every node's watches at the same moment, and most nodes have nothing to report.
//! So reads wait longer than writes do, and the whole delay is random. A node that does have news
//! catches up sooner: a write that gets through ends the wait.

use std::time::Duration;

use npu_agent_engine::Backoff;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::api::Api;
use crate::jitter;
use crate::retry_after::RetryAfter;

/// The limits of the random delay, in multiples of [`Api::retry_unit`].
const FIRST_LIMIT: u32 = 5;
const LONGEST_LIMIT: u32 = 60;
const LONGEST_URGENT_LIMIT: u32 = 20;

pub struct ReadRetries {
    unit: Duration,
    answered_writes: watch::Sender<()>,
    retry_after: RetryAfter,
    limits: Backoff,
}

impl ReadRetries {
    pub fn new(api: &Api) -> Self {
        let unit = api.retry_unit;
        Self {
            unit,
            answered_writes: api.answered_writes.clone(),
            retry_after: api.retry_after.clone(),
            limits: Backoff::new(unit * FIRST_LIMIT, unit * LONGEST_LIMIT),
        }
    }

    pub fn reset(&mut self) {
        self.limits.reset();
    }

    /// Waits until the next attempt is due.
    pub async fn wait(&mut self) {
        let limit = self.limits.next_delay();
        self.wait_up_to(limit).await;
    }

    /// Like [`Self::wait`], for a read that a writer or an operator is waiting for.
    pub async fn wait_briefly(&mut self) {
        let limit = self.limits.next_delay().min(self.unit * LONGEST_URGENT_LIMIT);
        self.wait_up_to(limit).await;
    }

    async fn wait_up_to(&self, limit: Duration) {
        let mut answered_writes = self.answered_writes.subscribe();
        // This limits the rate against a server that accepts writes and refuses reads.
        sleep(self.unit / 2).await;
        let _ = timeout(jitter::up_to(limit), answered_writes.changed()).await;
        self.retry_after.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use super::*;

    #[tokio::test]
    async fn a_write_that_is_answered_during_the_wait_ends_it_and_an_earlier_one_does_not() {
        let (writes, ages) = (watch::Sender::new(()), Duration::from_secs(1_000_000_000));
        let mut retries = ReadRetries {
            unit: Duration::ZERO,
            answered_writes: writes.clone(),
            retry_after: RetryAfter::default(),
            limits: Backoff::new(ages, ages),
        };
        writes.send_replace(());
        let mut wait = pin!(retries.wait());
        assert!(timeout(Duration::from_millis(20), &mut wait).await.is_err());
        writes.send_replace(());
        timeout(Duration::from_secs(30), wait).await.unwrap();
    }
}
