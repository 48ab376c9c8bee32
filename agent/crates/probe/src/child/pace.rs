//! Notices that the driver as a whole is slow, and then lets health calls go first.
//!
//! Where calls queue behind one lock, each reading in flight delays every chip's health. So while
//! the driver is slow, readings are taken one at a time across all chips.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use npu_agent_model::Timing;
use npu_hal::Slot;

/// An answer is slow if it takes more than the answer time-out divided by this.
const SLOW_TIMEOUT_DIVISOR: u32 = 10;
/// The driver is slow if more than one in this many chips are. With fewer, the chips may be faulty.
const SLOW_CHIPS_DIVISOR: usize = 4;

pub struct Pace {
    timing: Timing,
    chips: usize,
    state: Mutex<State>,
    reading_done: Condvar,
}

#[derive(Default)]
struct State {
    last_slow_answer: BTreeMap<Slot, Instant>,
    slow_until: Option<Instant>,
    /// While the driver is slow, one reading may be in flight. This is when it began.
    reading_since: Option<Instant>,
}

impl State {
    fn is_slow(&self) -> bool {
        self.slow_until.is_some_and(|until| Instant::now() < until)
    }
}

impl Pace {
    pub fn new(timing: Timing, chips: usize) -> Self {
        Self { timing, chips, state: Mutex::default(), reading_done: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records how long a usually quick call took to succeed, and returns whether that shows the
    /// driver to be slow. Calls that hang or fail are not recorded, so that a broken chip cannot
    /// extend the time that chips have to answer.
    pub fn record_answer(&self, slot: Slot, took: Duration) -> bool {
        if took <= self.timing.answer_timeout / SLOW_TIMEOUT_DIVISOR {
            return false;
        }
        let mut state = self.state();
        let period = self.timing.slow_timeout();
        state.last_slow_answer.insert(slot, Instant::now());
        state.last_slow_answer.retain(|_, answered| answered.elapsed() < period);
        let slow = state.last_slow_answer.len() * SLOW_CHIPS_DIVISOR > self.chips;
        if slow {
            state.slow_until = Some(Instant::now() + period);
        }
        slow
    }

    /// Makes a call that can wait. While the driver is slow, such calls take turns. One that hangs
    /// delays the others by one answer time-out.
    pub fn throttle<T>(&self, call: impl FnOnce() -> T) -> T {
        let mut state = self.state();
        while let Some(since) = state.reading_since
            && state.is_slow()
            && let Some(left) = self.timing.answer_timeout.checked_sub(since.elapsed())
        {
            let woken = self.reading_done.wait_timeout(state, left);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        let turn = state.is_slow().then(Instant::now);
        state.reading_since = turn;
        drop(state);

        let result = call();
        if turn.is_some() {
            let mut state = self.state();
            // If this call took too long, another one has the turn by now.
            if state.reading_since == turn {
                state.reading_since = None;
                drop(state);
                self.reading_done.notify_all();
            }
        }
        result
    }
}
