//! How soon a connection that has died in silence is noticed.
//!
//! TCP keep-alive is not enough, since a load balancer can go on acknowledging packets that it no
//! longer forwards. So the server itself must answer: a ping under HTTP/2, and under HTTP/1.1,
//! which has no pings, by ending each watch on time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper::Version;
use npu_agent_model::Timing;

use crate::client::REQUEST_TIMEOUT;
use crate::jitter;

const LONGEST_QUIET: Duration = Duration::from_secs(30);
const QUIET_POLLS: u32 = 30;
/// Just under the five minutes after which some load balancers drop a request.
const LONGEST_PINGED_WATCH: Duration = Duration::from_secs(290);

#[derive(Clone)]
pub struct Liveness {
    /// The server must give a sign of life after this much silence.
    pub quiet: Duration,
    /// It has this long to give it.
    pub grace: Duration,
    /// Whether the latest response came over HTTP/2. Clones share it.
    pinged: Arc<AtomicBool>,
}

impl Default for Liveness {
    fn default() -> Self {
        Self { quiet: LONGEST_QUIET, grace: REQUEST_TIMEOUT, pinged: Arc::default() }
    }
}

impl Liveness {
    /// The settings can shorten the default times, and cannot lengthen them.
    pub fn new(timing: &Timing) -> Self {
        Self {
            quiet: timing.poll_interval.saturating_mul(QUIET_POLLS).min(LONGEST_QUIET),
            grace: timing.answer_timeout.min(REQUEST_TIMEOUT),
            ..Self::default()
        }
    }

    pub fn note_response(&self, version: Version) {
        self.pinged.store(version == Version::HTTP_2, Ordering::Relaxed);
    }

    /// The time after which a request that has no answer is given up.
    pub fn silence_limit(&self) -> Duration {
        self.quiet + self.grace
    }

    /// How long the server is asked to keep a watch open. The time differs for each watch, so that
    /// watches that began together after an outage are not all renewed together.
    pub fn watch_seconds(&self) -> u32 {
        let is_pinged = self.pinged.load(Ordering::Relaxed);
        let longest = if is_pinged { LONGEST_PINGED_WATCH } else { self.quiet };
        // Zero would leave the choice to the server.
        (jitter::just_under(longest).as_secs() as u32).max(1)
    }
}
