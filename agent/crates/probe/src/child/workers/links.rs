//! The slow readings of one chip's links, ports and ECC records. No fault waits for them.

use std::time::{Duration, Instant};

use npu_agent_model::{Observation, Timing};
use npu_hal::{Group, Slot};

use crate::child::context::WorkerContext;

#[derive(Clone, Copy)]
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
    let mut timing = context.live_timing.get();
    let mut schedule = reschedule(&[], &timing, Instant::now() + offset);
    loop {
        // Of the groups that are due together, those that reuse answers go first, while the answers
        // are young enough.
        let next = schedule.iter_mut().min_by_key(|scheduled| {
            (scheduled.due, !matches!(scheduled.group, Group::Traffic | Group::Roce))
        });
        let due = next.as_ref().map(|scheduled| scheduled.due);
        if context.live_timing.wait_for_other_rates(&timing.rates, due) {
            timing = context.live_timing.get();
            schedule = reschedule(&schedule, &timing, Instant::now());
            continue;
        }
        let Some(next) = next else { continue };
        next.due = context.next_tick(next.period) + offset;
        let (sample, measured) = context.sample(slot, next.group);
        let observation = Observation::Sample(id.clone(), next.group, sample, measured);
        context.reporter.report(&observation, !next.read_before);
        next.read_before = true;
    }
}

/// The groups that are on. Those that are new, or have a new period, are due at `first_due`.
fn reschedule(
    before: &[ScheduledGroup],
    timing: &Timing,
    first_due: Instant,
) -> Vec<ScheduledGroup> {
    let mut schedule = Vec::new();
    for (group, period) in timing.link_schedule() {
        let unchanged = before.iter().find(|known| known.group == group && known.period == period);
        let new = ScheduledGroup { group, period, due: first_due, read_before: false };
        schedule.push(unchanged.copied().unwrap_or(new));
    }
    schedule
}
