//! The processes on one chip. The host answers this, so it is kept apart from the readings, each of
//! which can wait a minute for a dead chip: that chip is reset only if its list stays current.

use std::thread::sleep;
use std::time::Instant;

use npu_hal::{Group, Slot};

use super::lanes::Lanes;
use npu_agent_model::Observation;

pub fn run(lanes: &Lanes, slot: Slot) {
    lanes.wait_for_service();
    let mut schedule = lanes.timing.schedule().into_iter();
    let Some((_, period)) = schedule.find(|(group, _)| *group == Group::Processes) else { return };
    let mut first = true;
    loop {
        // A chip that cannot describe itself may still have processes, which a reset would kill.
        let Some(id) = lanes.id(slot) else {
            lanes.wait_for_next_poll();
            continue;
        };
        let sample = lanes.sample(slot, Group::Processes);
        let observation = Observation::Sample(id, Group::Processes, sample);
        lanes.reporter.report(&observation, std::mem::take(&mut first));
        sleep(lanes.next_tick(period).saturating_duration_since(Instant::now()));
    }
}
