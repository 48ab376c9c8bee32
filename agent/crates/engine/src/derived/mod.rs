//! What is added up from readings over time. No verdict depends on it, and none of it is stored.

mod energy;
mod idle;

use npu_hal::{Group, Quantity};

use npu_agent_model::{Input, Latencies, Moment, Observation, Snapshot, Timing};

#[derive(Default)]
pub struct DerivedMetrics {
    pub energy: energy::Energy,
    pub idle: idle::Idle,
    pub latencies: Latencies,
}

impl DerivedMetrics {
    pub fn record(&mut self, input: &Input, snapshot: &Snapshot, timing: &Timing, now: Moment) {
        match input {
            Input::Driver(Observation::Timed(batch)) => self.latencies.merge(batch),
            Input::Driver(Observation::Sample(id, group, sample)) => {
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
            // The new pod may have the name of the old. On a shared chip the others count on.
            Input::Allocated(ids) => {
                let sole = |id: &&_| snapshot.chip(id).is_some_and(|chip| chip.holders.len() <= 1);
                ids.iter().filter(sole).for_each(|id| self.idle.forget(id));
            }
            _ => {}
        }
    }
}
