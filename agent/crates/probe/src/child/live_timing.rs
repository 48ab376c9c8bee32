//! The probe's timing, in which the choice of metrics can change while the workers run.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use npu_agent_model::{Rates, Timing};

pub struct LiveTiming {
    timing: Mutex<Timing>,
    changed: Condvar,
}

impl LiveTiming {
    pub fn new(timing: Timing) -> Self {
        Self { timing: Mutex::new(timing), changed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, Timing> {
        self.timing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self) -> Timing {
        *self.lock()
    }

    pub fn set_rates(&self, rates: Rates) {
        self.lock().rates = rates;
        self.changed.notify_all();
    }

    /// Waits until the rates are no longer `known`, or until `deadline`. Returns whether they differ.
    pub fn wait_for_other_rates(&self, known: &Rates, deadline: Option<Instant>) -> bool {
        let unchanged = |timing: &mut Timing| timing.rates == *known;
        match deadline {
            Some(deadline) => {
                let limit = deadline.saturating_duration_since(Instant::now());
                drop(self.changed.wait_timeout_while(self.lock(), limit, unchanged));
            }
            None => drop(self.changed.wait_while(self.lock(), unchanged)),
        }
        self.lock().rates != *known
    }
}
