//! Energy, integrated from power readings.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_agent_model::{Moment, Snapshot};
use npu_hal::{Device, DeviceId};

#[derive(Clone, Default)]
pub struct Energy(BTreeMap<DeviceId, Meter>);

#[derive(Clone, Default)]
struct Meter {
    joules: f64,
    /// The latest reading. A failed reading clears it.
    last: Option<Reading>,
}

#[derive(Clone, Copy)]
struct Reading {
    at: Moment,
    watts: f64,
}

/// Whether both chips report the power of one sensor, which is their card's.
fn share_sensor(device: &Device, other: &Device) -> bool {
    match (device.card, other.card) {
        (Some(first), Some(second)) => device.card_power && first.card == second.card,
        _ => false,
    }
}

impl Energy {
    /// Adds the energy used since the previous reading, unless that is more than `max_gap` old.
    /// `watts` is `None` if the reading failed.
    pub fn record(
        &mut self,
        device: &Device,
        watts: Option<f64>,
        snapshot: &Snapshot,
        max_gap: Duration,
        now: Moment,
    ) {
        let is_recent = |reading: &Reading| now.since(reading.at) <= max_gap;
        let has_recent_reading = |other: &Device| {
            self.0.get(&other.id).is_some_and(|meter| meter.last.as_ref().is_some_and(is_recent))
        };
        // A card's power is divided among its chips. A chip without readings gets no share, so that
        // the shares still add up to the card's energy.
        let devices = snapshot.chips.iter().map(|chip| &*chip.device);
        let others = devices.filter(|other| {
            other.id != device.id && share_sensor(device, other) && has_recent_reading(other)
        });
        let shares = 1 + others.count();

        let meter = self.0.entry(device.id.clone()).or_default();
        if let Some(previous) = meter.last.filter(is_recent)
            && let Some(watts) = watts
        {
            let mean_watts = previous.watts.midpoint(watts);
            meter.joules += mean_watts * now.since(previous.at).as_secs_f64() / shares as f64;
        }
        meter.last = watts.map(|watts| Reading { at: now, watts });
    }

    pub fn joules(&self, id: &DeviceId) -> Option<f64> {
        self.0.get(id).map(|meter| meter.joules)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_time_between_two_good_readings_in_a_row_counts() {
        let mut energy = Energy::default();
        let device = Device::default();
        for (second, watts, joules) in [
            (0, Some(100.0), 0.0),
            (5, Some(200.0), 750.0),
            (10, None, 750.0),
            (15, Some(200.0), 750.0),
            (20, Some(200.0), 1750.0),
            (36, Some(200.0), 1750.0),
            (37, Some(100.0), 1900.0),
        ] {
            let now = Moment::default() + Duration::from_secs(second);
            energy.record(&device, watts, &Snapshot::default(), Duration::from_secs(15), now);
            assert_eq!(energy.joules(&device.id), Some(joules), "at {second} s");
        }
    }
}
