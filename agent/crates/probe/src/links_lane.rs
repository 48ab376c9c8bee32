//! The slow readings of one chip's links and ports, on which no verdict rests.

use std::thread::sleep;
use std::time::Instant;

use npu_hal::Slot;

use super::lanes::Lanes;
use npu_agent_model::Observation;

pub fn run(lanes: &Lanes, slot: Slot) {
    lanes.wait_for_service();
    let lane = &lanes.chips[&slot];
    let id = &lane.device.wait().id;
    // Just after the link's health check, whose answers the backend may then use again.
    let lag = lanes.timing.poll_interval / 10;
    let mut groups: Vec<_> = lanes
        .timing
        .link_schedule()
        .map(|(group, period)| (group, period, Instant::now() + lag, true))
        .collect();
    while let Some((group, period, due, first)) = groups.iter_mut().min_by_key(|(.., due, _)| *due)
    {
        sleep(due.saturating_duration_since(Instant::now()));
        *due = lanes.next_tick(*period) + lag;
        let sample = lanes.sample(slot, *group);
        lanes
            .reporter
            .report(&Observation::Sample(id.clone(), *group, sample), std::mem::take(first));
    }
}
