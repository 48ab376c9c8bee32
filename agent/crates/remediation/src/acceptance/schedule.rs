//! Notes which chips need a test, and starts and stops the tests.

use std::collections::BTreeMap;

use npu_agent_model::{
    Activity, Moment, TestOrder, Timestamp, Timing, Transition, format_duration,
};
use npu_hal::{DeviceId, FaultCode};

use super::readiness::{Interruption, TestSubject, activity, occasion};
use super::record::Occasion;
use super::run::{Phase, Run};
use super::{Acceptance, Chip};
use crate::facts::{ChipFacts, NodeFacts};

type Subjects = BTreeMap<DeviceId, TestSubject>;

impl Acceptance {
    /// The need is noted while its cause lasts, so that the chip is never offered in between.
    /// `reset` has the chips that a reset has just hit.
    pub fn note_needs(&mut self, facts: &NodeFacts, reset: &[DeviceId], now: Timestamp) {
        if self.timeout.is_none() {
            for (id, chip) in &mut self.chips {
                if chip.record.waiting_since().is_some() {
                    self.transitions.push(Transition::TestDropped(id.clone()));
                }
                chip.record.stop_waiting();
            }
            return;
        }
        for id in reset {
            self.need(id, Occasion::Reset, now);
        }
        for (id, chip) in &facts.chips {
            for after in chip.condition.reasons.iter().filter_map(occasion) {
                self.need(id, after, now);
                self.count_fault_in_test(id);
            }
        }
    }

    fn count_fault_in_test(&mut self, id: &DeviceId) {
        let is_running = self.run_on(id).is_some_and(|run| run.has_processes() && !run.orphaned);
        let Some(chip) = self.chips.get_mut(id) else { return };
        if (is_running || chip.aftermath.is_some()) && !chip.fault_counted {
            chip.fault_counted = true;
            chip.record.tests_with_faults = chip.record.tests_with_faults.saturating_add(1);
        }
    }

    /// The chip has raised a fault that withholds it, however briefly.
    pub fn note_harmful_fault(&mut self, id: &DeviceId, code: FaultCode) {
        self.interrupt(id, Interruption::with_back_off(format!("the chip raised fault {code}")));
    }

    /// Queues a test that an operator asks for, or says why the chip cannot have one.
    pub fn request(
        &mut self,
        target: &ChipFacts,
        subject: &TestSubject,
        facts: &NodeFacts,
        now: Timestamp,
    ) -> Result<(), String> {
        if self.timeout.is_none() {
            return Err("the setting acceptance-test names no program".to_owned());
        }
        let Some(chip) = self.chips.get_mut(&target.device.id) else {
            return Err("the acceptance test is only for NPUs".to_owned());
        };
        if chip.record.under_way {
            return Err("its test is under way".to_owned());
        }
        if let Some(why) = subject.unwell(target, true) {
            return Err(why);
        }
        match activity(target, facts) {
            Activity::Idle => {}
            // The doubt that the last test has left ends within seconds.
            Activity::Unknown(_) if chip.aftermath.is_some() => {}
            Activity::Busy(why) | Activity::Unknown(why) => return Err(why),
        }
        chip.record.requested.get_or_insert(now);
        Ok(())
    }

    /// Applies all that is due by `now`. `subjects` has each chip that [`Self::withholds`].
    pub fn advance(&mut self, facts: &NodeFacts, subjects: &Subjects, now: Timestamp) {
        self.continue_run(facts, subjects, now.at);
        let tested = self.chips.iter().filter(|(_, chip)| chip.aftermath.is_some());
        for id in tested.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.continue_aftermath(&id, subjects.get(&id), now.at);
        }
        self.start_next(facts, subjects, now);
    }

    fn continue_run(&mut self, facts: &NodeFacts, subjects: &Subjects, now: Moment) {
        let (Some(run), Some(timeout)) = (&mut self.run, self.timeout) else { return };
        let id = run.order.chip.clone();
        let (Some(chip), Some(subject)) = (facts.chips.get(&id), subjects.get(&id)) else { return };
        let elapsed = now.since(run.since.at);
        if let Some(interruption) = subject.interruption(run.order.logical) {
            self.interrupt(&id, interruption);
        } else if let Activity::Busy(why) = &chip.activity {
            // Mere doubt does not stop it: the chip has been withheld since it was known to be idle.
            self.interrupt(&id, Interruption::with_back_off(format!("the chip {why}")));
        } else if let Phase::Storing { revision } = run.phase {
            // A broken disk is not to keep good chips out of service.
            let disk_fails = facts.storage.error.is_some() || elapsed > self.timing.answer_timeout;
            if activity(chip, facts) != Activity::Idle {
                self.interrupt(&id, Interruption::postponing("the chip may be in use"));
            } else if facts.storage.is_stored(revision) || disk_fails {
                run.phase = Phase::Running;
                run.since.at = now;
            }
        } else if elapsed >= timeout {
            let why = format!("it reached acceptance-timeout ({})", format_duration(timeout));
            self.interrupt(&id, Interruption::with_back_off(why));
        }
    }

    fn continue_aftermath(&mut self, id: &DeviceId, subject: Option<&TestSubject>, now: Moment) {
        let Some(aftermath) = self.aftermath(id) else { return };
        let is_over = aftermath.is_over(&self.timing, now);
        let interruption = subject.and_then(|subject| subject.interruption(aftermath.logical));
        if let Some(interruption) = interruption {
            self.interrupt(id, interruption);
        } else if is_over && !aftermath.is_polled() {
            let why = "the chip's faults could not be read afterwards";
            self.interrupt(id, Interruption::with_back_off(why));
        }
        let ended = self.chips.get_mut(id).and_then(|chip| chip.aftermath.take_if(|_| is_over));
        if let Some(pass) = ended.and_then(|aftermath| aftermath.pass) {
            self.conclude(id, pass, false);
        }
    }

    /// Requests come first, and then the chips with the fewest inconclusive tests, so that a test
    /// that keeps timing out does not hold up the others.
    fn start_next(&mut self, facts: &NodeFacts, subjects: &Subjects, now: Timestamp) {
        let mut ready = Vec::new();
        for (id, chip) in &mut self.chips {
            chip.delayed_by = None;
            let since = chip.record.waiting_since().filter(|_| !chip.record.under_way);
            let (Some(since), Some(target), Some(subject)) =
                (since, facts.chips.get(id), subjects.get(id))
            else {
                continue;
            };
            chip.delayed_by = delay(chip, target, subject, facts, &self.timing, now.at);
            // An Allocate call that saw the chip offered may not have been reported yet.
            let is_settled = now.at.since(since.at) >= self.timing.intervals().test_settle;
            if chip.delayed_by.is_none() && is_settled && chip.aftermath.is_none() {
                let rank = (chip.record.requested.is_none(), chip.record.inconclusive, since.at);
                ready.extend(subject.logical.map(|logical| (rank, &target.device, logical)));
            }
        }
        if self.run.is_none()
            && let Some((_, device, logical)) = ready.iter().min_by_key(|(rank, ..)| *rank)
            && let Some(chip) = self.chips.get_mut(&device.id)
        {
            chip.record.under_way = true;
            chip.fault_counted = false;
            self.runs_started += 1;
            let order = TestOrder {
                number: self.runs_started,
                chip: device.id.clone(),
                physical: device.physical,
                logical: *logical,
                stop: false,
            };
            let phase = Phase::Storing { revision: facts.storage.next_revision() };
            self.run = Some(Run { order, since: now, phase, orphaned: false });
        }
        for (_, device, _) in ready {
            if let Some(chip) = self.chips.get_mut(&device.id) {
                chip.delayed_by = Some("another chip is being tested".to_owned());
            }
        }
    }
}

/// Why a chip that waits for a test cannot have it now.
fn delay(
    chip: &Chip,
    target: &ChipFacts,
    subject: &TestSubject,
    facts: &NodeFacts,
    timing: &Timing,
    now: Moment,
) -> Option<String> {
    let record = &chip.record;
    let requested = record.requested.is_some();
    if let Some(why) = subject.unwell(target, requested) {
        return Some(why);
    }
    if !requested && record.has_faults_in_each_test() {
        let count = record.tests_with_faults;
        return Some(format!(
            "it had a fault in {count} tests, so only `npu-agent test` starts another"
        ));
    }
    if !requested && record.not_before.is_some_and(|time| now < time) {
        let wait = format_duration(record.retry_delay(timing));
        return Some(format!("the last one was inconclusive, and the next comes {wait} after it"));
    }
    match activity(target, facts) {
        Activity::Idle => None,
        Activity::Busy(why) | Activity::Unknown(why) => Some(why),
    }
}
