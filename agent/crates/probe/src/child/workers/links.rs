//! The slow readings of one chip's links and ports. No verdict depends on them.

use std::thread::sleep;
use std::time::{Duration, Instant};

use npu_agent_model::Observation;
use npu_hal::{Group, Slot};

use crate::child::context::WorkerContext;

struct ScheduledGroup {
    group: Group,
    period: Duration,
    due: Instant,
    read_before: bool,
}

pub fn run(context: &WorkerContext, slot: Slot) {
    context.wait_for_takeover();
    let id = &context.chips[&slot].device.wait().id;
    // These are read just after the link's health check, so that the backend can reuse its answers.
    let offset = context.intervals.link_readings_offset;
    let mut schedule = Vec::new();
    for (group, period) in context.timing.link_schedule() {
        let due = Instant::now() + offset;
        schedule.push(ScheduledGroup { group, period, due, read_before: false });
    }
    while let Some(next) = schedule.iter_mut().min_by_key(|scheduled| scheduled.due) {
        sleep(next.due.saturating_duration_since(Instant::now()));
        next.due = context.next_tick(next.period) + offset;
        let (sample, measured) = context.sample(slot, next.group);
        let observation = Observation::Sample(id.clone(), next.group, sample, measured);
        context.reporter.report(&observation, !next.read_before);
        next.read_before = true;
    }
}
