//! One chip's regular readings, the texts of its fault codes, and its full description.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

use npu_agent_model::Observation;
use npu_hal::{Device, DeviceId, FaultCode, Group, Quantity, Slot};

use crate::child::context::WorkerContext;

struct ScheduledGroup {
    group: Group,
    period: Duration,
    due: Instant,
}

struct ReadingsWorker<'a> {
    context: &'a WorkerContext,
    slot: Slot,
    id: &'a DeviceId,
    schedule: Vec<ScheduledGroup>,
    /// The latest reading of [`Quantity::LinkUp`].
    link_up: Option<f64>,
    /// The active codes whose texts have been asked for.
    explained_codes: Vec<FaultCode>,
    /// The latest description that this worker has reported.
    description: Option<Device>,
    description_due: Instant,
}

pub fn run(context: &WorkerContext, slot: Slot) {
    context.wait_for_takeover();
    let id = &context.chips[&slot].device.wait().id;
    let mut schedule = Vec::new();
    for (group, period) in context.timing.schedule() {
        if group != Group::Processes {
            schedule.push(ScheduledGroup { group, period, due: Instant::now() });
        }
    }
    let mut worker = ReadingsWorker {
        context,
        slot,
        id,
        schedule,
        link_up: None,
        explained_codes: Vec::new(),
        description: None,
        description_due: Instant::now(),
    };
    loop {
        worker.update_periods();
        worker.read_due_groups();
        worker.explain_new_codes();
        worker.describe_if_due();
        worker.wait();
    }
}

impl ReadingsWorker<'_> {
    /// A resting chip's worker sleeps through the polls at which nothing is due.
    fn wait(&self) {
        let next_due = self.schedule.iter().map(|scheduled| scheduled.due).min();
        let next_poll = self.context.next_tick(self.context.timing.poll_interval);
        let wake = match next_due {
            Some(due) if self.context.is_resting(self.slot) => due.max(next_poll),
            _ => next_poll,
        };
        sleep(wake.saturating_duration_since(Instant::now()));
    }

    /// Follows the choice of metrics, and whether the chip rests. A group whose period has changed
    /// is read at once.
    fn update_periods(&mut self) {
        let timing = self.context.live_timing.get();
        let resting = self.context.is_resting(self.slot);
        let periods = if resting { timing.resting_schedule() } else { timing.schedule() };
        for (group, period) in periods {
            let scheduled = self.schedule.iter_mut().find(|scheduled| scheduled.group == group);
            if let Some(scheduled) = scheduled.filter(|scheduled| scheduled.period != period) {
                *scheduled = ScheduledGroup { group, period, due: Instant::now() };
            }
        }
    }

    fn read_due_groups(&mut self) {
        let Self { context, slot, id, .. } = *self;
        let mut recheck_link = context.chips[&slot].had_event.swap(false, Ordering::Relaxed);
        for ScheduledGroup { group, period, due } in &mut self.schedule {
            if *due > Instant::now() {
                continue;
            }
            let (sample, measured) = context.sample(slot, *group);
            if *group == Group::Utilization && sample.get(Quantity::CorePercent) != Some(0.0) {
                context.chips[&slot].last_work.mark();
            }
            if *group == Group::Network {
                // A link that has just gone down is the most likely to change again.
                let link_up = sample.get(Quantity::LinkUp);
                recheck_link |= link_up != self.link_up && link_up == Some(0.0);
                self.link_up = link_up;
            }
            let observation = Observation::Sample(id.clone(), *group, sample, measured);
            context.reporter.report(&observation, self.description.is_none());
            *due = context.next_tick(*period);
        }
        for ScheduledGroup { group, due, .. } in &mut self.schedule {
            if recheck_link && *group == Group::Network {
                *due = (Instant::now() + context.intervals.link_recheck).min(*due);
            }
        }
    }

    /// Asks the driver for the text of each fault code that has appeared since the last call.
    fn explain_new_codes(&mut self) {
        let Self { context, slot, .. } = *self;
        let chip = &context.chips[&slot];
        let codes = chip.codes.lock().unwrap_or_else(PoisonError::into_inner).clone();
        for &code in codes.iter().filter(|code| !self.explained_codes.contains(code)) {
            let text = context.low_priority_call(slot, || context.backend.fault_text(slot, code));
            if let Some(text) = text {
                context.reporter.send(&Observation::FaultText(self.id.clone(), code, text));
            }
        }
        self.explained_codes = codes;
    }

    fn describe_if_due(&mut self) {
        let Self { context, slot, .. } = *self;
        let outdated = context.chips[&slot].description_outdated.swap(false, Ordering::Relaxed);
        if !outdated && self.description_due > Instant::now() {
            return;
        }
        self.description_due = context.next_tick(context.intervals.description);
        let Ok(device) = context.low_priority_call(slot, || context.backend.describe(slot)) else {
            // The call also fails if the address now reaches another chip. Health polls cannot
            // show that while both chips are healthy, so the address is checked here.
            let _ = context.resolve(slot);
            return;
        };
        if self.description.as_ref() != Some(&device) {
            context.reporter.send(&Observation::Described(Box::new(device.clone())));
            self.description = Some(device);
        }
    }
}
