//! The rated clock, and why a chip runs below it.

use std::ops::RangeInclusive;

use super::{Call, Reader};
use crate::ascend::mutex::lock;
use crate::{Error, ErrorKind, Quantity, Sample, Throttle};

const PLAUSIBLE_MEGAHERTZ: RangeInclusive<u32> = 100..=10_000;

#[derive(Clone, Copy, Default)]
pub struct Clock {
    /// It never changes, so it is read once.
    rated_megahertz: Option<u32>,
    /// Whether the latest reading of the load was above zero.
    loaded: bool,
}

/// The cause that a bit of the driver's mask stands for.
fn cause(bit: u32) -> Throttle {
    match bit {
        0 => Throttle::Idle,
        2 => Throttle::Heat,
        3 | 4 => Throttle::Current,
        5 => Throttle::BoardPower,
        8 => Throttle::SupplyNoise,
        10 => Throttle::PowerCap,
        11 => Throttle::LoadManagement,
        _ => Throttle::Other,
    }
}

fn causes(mask: u64) -> impl Iterator<Item = Throttle> {
    let is_set = move |wanted: &Throttle| {
        (0..u64::BITS).any(|bit| mask & (1 << bit) != 0 && cause(bit) == *wanted)
    };
    Throttle::ALL.into_iter().filter(is_set)
}

impl Reader<'_> {
    pub(super) fn remember_load(&self, utilization: &Sample) {
        let load = utilization.get(Quantity::CorePercent);
        lock(&self.known.clock).loaded = load.is_some_and(|percent| percent > 0.0);
    }

    pub(super) fn add_clock(&self, sensors: &mut Sample) {
        let Some(current) = sensors.get(Quantity::CoreMegahertz) else { return };
        let clock = *lock(&self.known.clock);
        let Some(rated) = clock.rated_megahertz.or_else(|| self.read_rated_clock(sensors)) else {
            return;
        };
        sensors.values.push((Quantity::RatedCoreMegahertz, rated.into()));
        // An idle chip is usually below its rated clock, and the cause is of no interest.
        if self.family.tells_throttle_cause && clock.loaded && current < f64::from(rated) {
            let read = || self.dcmi.throttle_causes(self.at);
            let mask = self.known.calls.ask(Call::ThrottleCause, sensors, read).unwrap_or(0);
            sensors.values.extend(causes(mask).map(|cause| (Quantity::Throttled(cause), 1.0)));
        }
    }

    fn read_rated_clock(&self, sensors: &mut Sample) -> Option<u32> {
        let read = || match self.dcmi.rated_megahertz(self.at)? {
            rated if PLAUSIBLE_MEGAHERTZ.contains(&rated) => Ok(rated),
            other => {
                let detail = format!("{other} is no rated clock");
                Err(Error::new(ErrorKind::Failed, "invalid value", detail))
            }
        };
        let rated = self.known.calls.ask(Call::RatedClock, sensors, read);
        lock(&self.known.clock).rated_megahertz = rated;
        rated
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_is_named_once_and_an_unknown_bit_is_kept() {
        let found = Vec::from_iter(causes(0b1_1100 | 1 << 63));
        assert_eq!(found, [Throttle::Heat, Throttle::Current, Throttle::Other]);
    }
}
