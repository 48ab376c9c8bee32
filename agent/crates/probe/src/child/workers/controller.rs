//! The faults of a card's controller (MCU).
//!
//! On some chips, such as the 950, the full health call also asks the card's controller. That call
//! is made seldom and on a thread of its own. The health worker polls the chip alone, and merges
//! the latest full answer into each result.

use std::time::{Duration, Instant};

use npu_hal::{Error, FaultCode, Health, Severity, Slot};

use crate::child::context::WorkerContext;

pub fn run(context: &WorkerContext, slot: Slot) {
    loop {
        context.chips[&slot].controller_answer.set(full_health(context, slot));
        // This is as often as the vendor's exporter asks.
        context.wait_for_tick(context.intervals.controller_check);
    }
}

fn full_health(context: &WorkerContext, slot: Slot) -> Result<Health, Error> {
    context.chips[&slot].barrier.pass(|| context.backend.health(slot))
}

/// What the health worker knows about the controller.
#[derive(Default)]
pub struct Controller {
    /// Why the controller counts as silent, if it does.
    pub silent: Option<String>,
    /// When the latest full answer came, or was found overdue. `None` before the first poll.
    updated: Option<Instant>,
    /// The latest full answer said that the chip is gone.
    gone: bool,
    /// The faults that only the full call lists, and the alarm that goes with them.
    codes: Vec<FaultCode>,
    alarm: Option<Severity>,
    /// The chip's own faults and alarm in the previous poll.
    own_codes: Vec<FaultCode>,
    own_alarm: Option<Severity>,
}

impl Controller {
    /// Adds the controller's latest faults to the chip's `own` health. Returns `None` if the chip
    /// answers and nothing new is known about its faults.
    pub fn add_faults(
        &mut self,
        context: &WorkerContext,
        slot: Slot,
        own: Result<Health, Error>,
    ) -> Option<Result<Health, Error>> {
        let Ok(Health::Present { alarm, codes }) = own else { return Some(own) };
        let full = self.receive(context, slot);
        if self.gone {
            return full;
        }
        match codes {
            Ok(codes) => Some(Ok(self.merge(alarm, codes))),
            Err(_) if self.silent.is_some() => None,
            // An older library lists codes only in the full call. Each answer is reported once,
            // since repeating it would end a fault that an event has raised in the meantime.
            Err(_) => full,
        }
    }

    /// The full answer includes the chip's own faults. Those are removed from it here, so that they
    /// end as soon as the chip stops listing them.
    fn merge(&mut self, own_alarm: Option<Severity>, own_codes: Vec<FaultCode>) -> Health {
        let count_before = self.codes.len();
        self.codes.retain(|code| !own_codes.contains(code) && !self.own_codes.contains(code));
        if self.codes.len() < count_before && self.alarm <= own_alarm.max(self.own_alarm) {
            self.alarm = None;
        }
        let codes = [&own_codes[..], &self.codes].concat();
        self.own_alarm = own_alarm;
        self.own_codes = own_codes;
        Health::Present { alarm: own_alarm.max(self.alarm), codes: Ok(codes) }
    }

    /// Records and returns the full call's answer, if there is a new one.
    fn receive(&mut self, context: &WorkerContext, slot: Slot) -> Option<Result<Health, Error>> {
        let answer_timeout = context.timing.answer_timeout;
        // The first poll waits, so that the first verdict includes the controller's faults.
        let wait = if self.updated.is_none() { answer_timeout / 4 } else { Duration::ZERO };
        let mut answer = context.chips[&slot].controller_answer.take(wait);
        // A lost chip must be confirmed within two polls, so each poll needs a fresh answer. The
        // call is quick then: the driver reports a lost chip before it asks the controller.
        if self.gone || answer == Some(Ok(Health::Gone)) {
            answer = Some(full_health(context, slot));
        }
        self.gone = answer == Some(Ok(Health::Gone));
        let limit = context.intervals.controller_check + answer_timeout;
        self.silent = match &answer {
            None if self.updated.is_some_and(|updated| updated.elapsed() <= limit) => return None,
            None => Some("no answer".to_owned()),
            Some(Err(error) | Ok(Health::Present { codes: Err(error), .. })) => {
                Some(error.to_string())
            }
            Some(Ok(Health::Gone)) => None,
            Some(Ok(Health::Present { alarm, codes: Ok(codes) })) => {
                self.alarm = *alarm;
                self.codes = codes.clone();
                None
            }
        };
        self.updated = Some(Instant::now());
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
