//! Keeps a chip's lanes out of the driver while it is being reset, or another probe serves it.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Not a read-write lock, since a call that never returns must not prevent the reset that cures it.
#[derive(Default)]
pub struct ResetBarrier {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    closed: bool,
    paused: bool,
    inside: usize,
}

/// Opens the gate again when dropped.
pub struct Closed<'a>(&'a ResetBarrier);

impl ResetBarrier {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn pass<T>(&self, call: impl FnOnce() -> T) -> T {
        self.changed
            .wait_while(self.state(), |state| state.closed || state.paused)
            .unwrap_or_else(PoisonError::into_inner)
            .inside += 1;
        let result = call();
        let mut state = self.state();
        state.inside -= 1;
        if state.closed {
            self.changed.notify_all();
        }
        result
    }

    pub fn set_paused(&self, paused: bool) {
        self.state().paused = paused;
        self.changed.notify_all();
    }

    /// Waits up to `patience` for the calls in flight.
    pub fn close(&self, patience: Duration) -> Closed<'_> {
        let mut state = self.state();
        state.closed = true;
        drop(self.changed.wait_timeout_while(state, patience, |it| it.inside > 0));
        Closed(self)
    }
}

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        self.0.state().closed = false;
        self.0.changed.notify_all();
    }
}
