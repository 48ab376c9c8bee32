//! A chip's latest load and clock, by which its other readings and its neighbours' are judged.

use npu_agent_model::{Moment, Policy, Timing};
use npu_hal::{Group, Quantity, Sample};

#[derive(Clone, Copy, Default)]
pub struct Workload {
    load_percent: Option<(f64, Moment)>,
    /// Set only if the chip was under load at the time.
    working_megahertz: Option<(f64, Moment)>,
}

impl Workload {
    pub fn sampled(
        &mut self,
        group: Group,
        sample: &Sample,
        policy: &Policy,
        timing: &Timing,
        now: Moment,
    ) {
        let timed = |quantity| sample.get(quantity).map(|value| (value, now));
        match group {
            Group::Utilization => self.load_percent = timed(Quantity::CorePercent),
            Group::Sensors => {
                let loaded = self.is_loaded(policy, timing, now) == Some(true);
                self.working_megahertz = timed(Quantity::CoreMegahertz).filter(|_| loaded);
            }
            _ => {}
        }
    }

    /// `None` if the load is not known.
    pub fn is_loaded(&self, policy: &Policy, timing: &Timing, now: Moment) -> Option<bool> {
        let percent = fresh(self.load_percent, Group::Utilization, timing, now)?;
        Some(percent >= policy.degradation.throttle.load_percent as f64)
    }

    pub fn working_megahertz(&self, timing: &Timing, now: Moment) -> Option<f64> {
        fresh(self.working_megahertz, Group::Sensors, timing, now)
    }
}

fn fresh(
    reading: Option<(f64, Moment)>,
    group: Group,
    timing: &Timing,
    now: Moment,
) -> Option<f64> {
    let (value, read_at) = reading?;
    (now.since(read_at) <= timing.max_age(group)).then_some(value)
}
