//! Lists the processes on one chip.
//!
//! The host answers this call, even for a dead chip, while each other reading of a dead chip can
//! take a minute. A chip is reset only if its list is current, so the list has a worker of its own.

use npu_agent_model::Observation;
use npu_hal::{Group, Slot};

use crate::child::context::WorkerContext;

pub fn run(context: &WorkerContext, slot: Slot) {
    context.wait_for_takeover();
    let mut first = true;
    loop {
        // This needs only the id. A chip that cannot be described may still have processes, which
        // a reset would kill.
        let Some(id) = context.id(slot) else {
            context.wait_for_next_poll();
            continue;
        };
        let (sample, measured) = context.sample(slot, Group::Processes);
        if sample.processes.as_ref().is_none_or(|processes| !processes.is_empty()) {
            context.chips[&slot].last_work.mark();
        }
        let observation = Observation::Sample(id, Group::Processes, sample, measured);
        context.reporter.report(&observation, first);
        first = false;
        let mut schedule = context.live_timing.get().schedule().into_iter();
        let Some((_, period)) = schedule.find(|(group, _)| *group == Group::Processes) else {
            return;
        };
        context.wait_for_tick(period);
    }
}
