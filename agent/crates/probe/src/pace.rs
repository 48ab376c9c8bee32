//! Notices that the driver as a whole is slow, and then lets health calls go first.
//!
//! Where calls queue behind one lock, each reading in flight delays every chip's health. So while
//! the driver is slow, readings are taken one at a time across all chips.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use npu_hal::Slot;

use npu_agent_model::Timing;

/// An answer is slow if it takes more than this part of the answer time-out.
const SLOW_PART_OF_TIMEOUT: u32 = 10;
/// The driver is slow if more than this part of the chips are. Fewer may only be sick.
const SLOW_PART_OF_CHIPS: usize = 4;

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
    /// When the one reading that is allowed began.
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

    /// Notes how long a call that is usually quick took to succeed. Returns whether that shows the
    /// driver to be slow. A call that hangs or fails shows nothing, so it buys no chip more time.
    pub fn answered(&self, slot: Slot, took: Duration) -> bool {
        if took <= self.timing.answer_timeout / SLOW_PART_OF_TIMEOUT {
            return false;
        }
        let (mut state, period) = (self.state(), self.timing.slow_timeout());
        state.last_slow_answer.insert(slot, Instant::now());
        state.last_slow_answer.retain(|_, at| at.elapsed() < period);
        let slow = state.last_slow_answer.len() * SLOW_PART_OF_CHIPS > self.chips;
        if slow {
            state.slow_until = Some(Instant::now() + period);
        }
        slow
    }

    /// Makes a call that can wait. One that hangs holds up the others for one answer time-out.
    pub fn after_health<T>(&self, call: impl FnOnce() -> T) -> T {
        let mut state = self.state();
        while let Some(since) = state.reading_since.filter(|_| state.is_slow())
            && let Some(left) = self.timing.answer_timeout.checked_sub(since.elapsed())
        {
            let woken = self.reading_done.wait_timeout(state, left);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        let turn = state.is_slow().then(Instant::now);
        state.reading_since = turn;
        drop(state);

        let result = call();
        if turn.is_some()
            && self.state().reading_since.take_if(|since| Some(*since) == turn).is_some()
        {
            self.reading_done.notify_all();
        }
        result
    }
}
