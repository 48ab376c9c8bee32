//! How long a pod has held a chip without using it.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_hal::Quantity::{self, CorePercent, CubePercent, OverallPercent, VectorPercent};
use npu_hal::{DeviceId, Sample};

use crate::core::{ChipView, Holder, Moment};

const LOADS: [Quantity; 4] = [CorePercent, VectorPercent, CubePercent, OverallPercent];

#[derive(Default)]
pub struct Idle(BTreeMap<DeviceId, Stretch>);

struct Stretch {
    holder: Holder,
    /// The first of the readings in a row that showed no load.
    since: Option<Moment>,
    last_read: Moment,
}

impl Idle {
    pub fn record(&mut self, chip: &ChipView, sample: &Sample, max_gap: Duration, now: Moment) {
        let id = &chip.device.id;
        let Some(holder) = chip.holder.clone() else { return self.forget(id) };
        let busy = LOADS.iter().any(|load| sample.get(*load).is_some_and(|it| it > 0.0));
        if !busy && sample.get(CorePercent).is_none() {
            return;
        }
        // The chip may have worked during a gap.
        let unbroken = |it: &&Stretch| it.holder == holder && now.since(it.last_read) <= max_gap;
        let since = self.0.get(id).filter(unbroken).and_then(|it| it.since);
        let since = (!busy).then(|| since.unwrap_or(now));
        self.0.insert(id.clone(), Stretch { holder, since, last_read: now });
    }

    pub fn forget(&mut self, id: &DeviceId) {
        self.0.remove(id);
    }

    /// As of the last reading, if that was taken under this holder.
    pub fn under(&self, id: &DeviceId, holder: &Holder) -> Option<Duration> {
        let stretch = self.0.get(id).filter(|it| it.holder == *holder)?;
        Some(stretch.since.map_or(Duration::ZERO, |since| stretch.last_read.since(since)))
    }
}
