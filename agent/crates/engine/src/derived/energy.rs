//! Energy, integrated from power readings.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_hal::{Device, DeviceId};

use npu_agent_model::{Moment, Snapshot};

#[derive(Default)]
pub struct Energy(BTreeMap<DeviceId, Meter>);

#[derive(Default)]
struct Meter {
    joules: f64,
    /// In watts. A reading that fails clears it.
    last: Option<(Moment, f64)>,
}

/// Whether the two chips' power readings are those of one sensor, their card's.
fn share_sensor(a: &Device, b: &Device) -> bool {
    a.card_power && a.card.zip(b.card).is_some_and(|(a, b)| a.card == b.card)
}

impl Energy {
    pub fn record(
        &mut self,
        device: &Device,
        watts: Option<f64>,
        snapshot: &Snapshot,
        max_gap: Duration,
        now: Moment,
    ) {
        let recent = |(at, _): &(Moment, f64)| now.since(*at) <= max_gap;
        // A chip without readings takes no share, so that the card's sum stays whole.
        let others = (snapshot.chips.iter().map(|chip| &*chip.device))
            .filter(|other| other.id != device.id && share_sensor(device, other))
            .filter_map(|other| self.0.get(&other.id)?.last.filter(recent))
            .count();
        let meter = self.0.entry(device.id.clone()).or_default();
        if let Some(((then, before), watts)) = meter.last.filter(recent).zip(watts) {
            let mean = before.midpoint(watts);
            meter.joules += mean * now.since(then).as_secs_f64() / (others + 1) as f64;
        }
        meter.last = watts.map(|watts| (now, watts));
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
        let (mut energy, device) = (Energy::default(), Device::default());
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
