//! The health call of a chip that also asks its card's controller, as a 950's does. It is made
//! seldom and on a thread of its own, and its answer is added to the health lane's.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use npu_hal::{Error, FaultCode, Health, Severity, Slot};

use super::lanes::Lanes;

/// As often as the vendor's exporter asks.
const POLLS_PER_CHECK: u32 = 5;

/// What this lane leaves for the health lane.
#[derive(Default)]
pub struct Latest {
    answer: Mutex<Option<Result<Health, Error>>>,
    answered: Condvar,
}

impl Latest {
    fn answer(&self) -> MutexGuard<'_, Option<Result<Health, Error>>> {
        self.answer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The answer that has come since the last take, or that comes within `patience`.
    fn take(&self, patience: Duration) -> Option<Result<Health, Error>> {
        let waited = self.answered.wait_timeout_while(self.answer(), patience, |it| it.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.take()
    }
}

pub fn run(lanes: &Lanes, slot: Slot) {
    let (lane, poll) = (&lanes.chips[&slot], lanes.timing.poll_interval);
    loop {
        let health = lane.gate.pass(|| lanes.backend.health(slot));
        // A chip that is gone says so before its controller is asked.
        let period = if health == Ok(Health::Gone) { poll } else { poll * POLLS_PER_CHECK };
        *lane.controller.answer() = Some(health);
        lane.controller.answered.notify_one();
        sleep(lanes.next_tick(period).saturating_duration_since(Instant::now()));
    }
}

/// The health lane's knowledge of the controller.
#[derive(Default)]
pub struct Controller {
    /// Why it counts as silent.
    pub silent: Option<String>,
    /// Absent before the first poll.
    heard: Option<Instant>,
    gone: bool,
    /// The faults that only the full health call lists, and the alarm that goes with them.
    codes: Vec<FaultCode>,
    alarm: Option<Severity>,
    /// The chip's own faults in the previous poll.
    own_before: Vec<FaultCode>,
}

impl Controller {
    /// Adds what the controller last said to the chip's `own` health. `None` if the chip answers
    /// and there is nothing new to say of its faults.
    pub fn complete(
        &mut self,
        lanes: &Lanes,
        slot: Slot,
        own: Result<Health, Error>,
    ) -> Option<Result<Health, Error>> {
        let Ok(Health::Present { alarm: own_alarm, codes: own_codes }) = own else {
            // It is about this moment too, and would be out of date once the chip answers.
            lanes.chips[&slot].controller.take(Duration::ZERO);
            return Some(own);
        };
        let full = self.receive(lanes, slot);
        if full == Some(Ok(Health::Gone)) {
            return full;
        }
        // An older library has only the full call. Its answer must not be repeated, or it would
        // end a fault that an event has raised since.
        let Ok(own_codes) = own_codes else { return full.filter(|_| self.silent.is_none()) };
        let had_codes = !self.codes.is_empty();
        self.codes.retain(|code| !own_codes.contains(code) && !self.own_before.contains(code));
        if had_codes && self.codes.is_empty() {
            self.alarm = None;
        }
        let codes = [&own_codes[..], &self.codes].concat();
        self.own_before = own_codes;
        Some(Ok(Health::Present { alarm: own_alarm.max(self.alarm), codes: Ok(codes) }))
    }

    /// Takes in the full call's answer, if there is a new one.
    fn receive(&mut self, lanes: &Lanes, slot: Slot) -> Option<Result<Health, Error>> {
        let timing = &lanes.timing;
        // The first verdict should know of the controller's faults. And a chip that was gone is
        // neither there nor gone a second time on the strength of an old answer.
        let needs_answer = self.heard.is_none() || self.gone;
        let patience = if needs_answer { timing.answer_timeout / 4 } else { Duration::ZERO };
        let answer = lanes.chips[&slot].controller.take(patience);
        let limit = timing.poll_interval * POLLS_PER_CHECK + timing.answer_timeout;
        let overdue = needs_answer || self.heard.is_some_and(|heard| heard.elapsed() > limit);
        match &answer {
            None if !overdue => return None,
            None => (self.silent, self.gone) = (Some("no answer".to_owned()), false),
            Some(Ok(Health::Gone)) => (self.silent, self.gone) = (None, true),
            Some(Err(error) | Ok(Health::Present { codes: Err(error), .. })) => {
                (self.silent, self.gone) = (Some(error.to_string()), false);
            }
            Some(Ok(Health::Present { alarm, codes: Ok(codes) })) => {
                (self.silent, self.gone) = (None, false);
                (self.alarm, self.codes) = (*alarm, codes.clone());
            }
        }
        self.heard = Some(Instant::now());
        answer
    }
}
