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
    let (lane, period) = (&lanes.chips[&slot], lanes.timing.poll_interval * POLLS_PER_CHECK);
    loop {
        let health = ask(lanes, slot);
        *lane.controller.answer() = Some(health);
        lane.controller.answered.notify_one();
        sleep(lanes.next_tick(period).saturating_duration_since(Instant::now()));
    }
}

fn ask(lanes: &Lanes, slot: Slot) -> Result<Health, Error> {
    lanes.chips[&slot].gate.pass(|| lanes.backend.health(slot))
}

/// The health lane's knowledge of the controller.
#[derive(Default)]
pub struct Controller {
    /// Why it counts as silent.
    pub silent: Option<String>,
    /// Absent before the first poll.
    heard: Option<Instant>,
    /// The full call last said that the chip is gone.
    gone: bool,
    /// The faults that only the full call lists, and the alarm that goes with them.
    codes: Vec<FaultCode>,
    alarm: Option<Severity>,
    /// The chip's own faults and alarm in the previous poll.
    own_codes: Vec<FaultCode>,
    own_alarm: Option<Severity>,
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
        let Ok(Health::Present { alarm, codes }) = own else { return Some(own) };
        let full = self.receive(lanes, slot);
        match codes {
            _ if self.gone => full,
            Ok(codes) => Some(Ok(self.merge(alarm, codes))),
            // An older library has only the full call. Its answer must not be repeated, or it would
            // end a fault that an event has raised since.
            Err(_) => full.filter(|_| self.silent.is_none()),
        }
    }

    /// The full call's answer also covers the chip's own faults, and must not outlast them.
    fn merge(&mut self, own_alarm: Option<Severity>, own_codes: Vec<FaultCode>) -> Health {
        let listed = self.codes.len();
        self.codes.retain(|code| !own_codes.contains(code) && !self.own_codes.contains(code));
        if self.codes.len() < listed && self.alarm <= own_alarm.max(self.own_alarm) {
            self.alarm = None;
        }
        let codes = [&own_codes[..], &self.codes].concat();
        (self.own_alarm, self.own_codes) = (own_alarm, own_codes);
        Health::Present { alarm: own_alarm.max(self.alarm), codes: Ok(codes) }
    }

    /// Takes in the full call's answer, if there is a new one.
    fn receive(&mut self, lanes: &Lanes, slot: Slot) -> Option<Result<Health, Error>> {
        let timing = &lanes.timing;
        // The first verdict should know of the controller's faults.
        let patience =
            if self.heard.is_none() { timing.answer_timeout / 4 } else { Duration::ZERO };
        let mut answer = lanes.chips[&slot].controller.take(patience);
        // Work must leave a chip that is gone in two polls, so each needs an answer of its own.
        // A chip that is gone says so before its controller is asked.
        if self.gone || answer == Some(Ok(Health::Gone)) {
            answer = Some(ask(lanes, slot));
        }
        self.gone = answer == Some(Ok(Health::Gone));
        let limit = timing.poll_interval * POLLS_PER_CHECK + timing.answer_timeout;
        self.silent = match &answer {
            None if self.heard.is_some_and(|heard| heard.elapsed() <= limit) => return None,
            None => Some("no answer".to_owned()),
            Some(Err(error) | Ok(Health::Present { codes: Err(error), .. })) => {
                Some(error.to_string())
            }
            Some(Ok(Health::Gone)) => None,
            Some(Ok(Health::Present { alarm, codes: Ok(codes) })) => {
                (self.alarm, self.codes) = (*alarm, codes.clone());
                None
            }
        };
        self.heard = Some(Instant::now());
        answer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_alarm_of_a_chips_own_fault_does_not_pass_to_the_controllers() {
        let (own, controllers) = (FaultCode(1), FaultCode(2));
        let after_own_fault = |full_alarm, own_alarm| {
            let mut controller = Controller {
                codes: vec![own, controllers],
                alarm: Some(full_alarm),
                ..Controller::default()
            };
            controller.merge(Some(own_alarm), vec![own]);
            controller.merge(None, Vec::new())
        };
        let alone = |alarm| Health::Present { alarm, codes: Ok(vec![controllers]) };
        assert_eq!(after_own_fault(Severity::Major, Severity::Major), alone(None));
        assert_eq!(after_own_fault(Severity::Major, Severity::Minor), alone(Some(Severity::Major)));
    }
}
