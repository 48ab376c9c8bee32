//! When a chip last showed some sign, shared between its workers.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

pub struct LastSeen(Mutex<Instant>);

/// A new probe knows nothing of the chip, so it starts as if it had just seen the sign.
impl Default for LastSeen {
    fn default() -> Self {
        Self(Mutex::new(Instant::now()))
    }
}

impl LastSeen {
    pub fn mark(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
    }

    pub fn is_within(&self, limit: Duration) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).elapsed() < limit
    }
}
