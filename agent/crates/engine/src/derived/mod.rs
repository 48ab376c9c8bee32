//! What is added up from readings over time. No verdict depends on it, and none of it is stored.

mod energy;
mod idle;
mod recent_faults;

use npu_agent_model::{Input, KubeletId, Latencies, Moment, Observation, Snapshot, Timing};
use npu_hal::{Group, Quantity};

#[derive(Clone, Default)]
pub struct DerivedMetrics {
    pub energy: energy::Energy,
    pub idle: idle::Idle,
    pub latencies: Latencies,
    pub recent_faults: recent_faults::RecentFaults,
}

impl DerivedMetrics {
    pub fn record(&mut self, input: &Input, snapshot: &Snapshot, timing: &Timing, now: Moment) {
        match input {
            Input::Driver(Observation::Timed(batch)) => self.latencies.merge(batch),
            Input::Driver(Observation::Sample(id, group, sample, _)) => {
                let Some(chip) = snapshot.chip(id) else { return };
                let max_gap = timing.max_age(*group);
                match group {
                    Group::Sensors => {
                        let watts = sample.get(Quantity::Watts);
                        self.energy.record(&chip.device, watts, snapshot, max_gap, now);
                    }
                    Group::Utilization if !chip.is_split() => {
                        self.idle.record(chip, sample, max_gap, now)
                    }
                    Group::Partitions if chip.is_split() => {
                        self.idle.record(chip, sample, max_gap, now)
                    }
                    _ => {}
                }
            }
            // The new pod may have the old one's name. On a shared chip the other pods keep their times.
            Input::Allocated(ids) => {
                for id in ids.iter().map(KubeletId::namesake) {
                    if snapshot.chip(&id).is_some_and(|chip| chip.holders.len() <= 1) {
                        self.idle.forget(&id);
                    }
                }
            }
            _ => {}
        }
    }
}
