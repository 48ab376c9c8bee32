//! Keeps a chip's workers out of the driver while the chip is reset, or another probe serves it.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// This is not a read-write lock, because a call that never returns must not prevent the reset
/// that would cure it.
#[derive(Default)]
pub struct ResetBarrier {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// A reset is under way.
    closed: bool,
    /// Another probe serves the chip, or this probe's addresses are no longer valid.
    paused: bool,
    calls_in_flight: usize,
}

/// Opens the barrier again when dropped.
pub struct ClosedBarrier<'a>(&'a ResetBarrier);

impl ResetBarrier {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until the barrier is neither closed nor paused, and then makes the call.
    pub fn pass<T>(&self, call: impl FnOnce() -> T) -> T {
        let mut state = self
            .changed
            .wait_while(self.state(), |state| state.closed || state.paused)
            .unwrap_or_else(PoisonError::into_inner);
        state.calls_in_flight += 1;
        drop(state);

        let result = call();

        let mut state = self.state();
        state.calls_in_flight -= 1;
        if state.closed {
            self.changed.notify_all();
        }
        result
    }

    pub fn set_paused(&self, paused: bool) {
        self.state().paused = paused;
        self.changed.notify_all();
    }

    /// Stops new calls, and waits up to `limit` for the calls in flight.
    pub fn close(&self, limit: Duration) -> ClosedBarrier<'_> {
        let mut state = self.state();
        state.closed = true;
        let state =
            self.changed.wait_timeout_while(state, limit, |state| state.calls_in_flight > 0);
        drop(state);
        ClosedBarrier(self)
    }
}

impl Drop for ClosedBarrier<'_> {
    fn drop(&mut self) {
        self.0.state().closed = false;
        self.0.changed.notify_all();
    }
}
