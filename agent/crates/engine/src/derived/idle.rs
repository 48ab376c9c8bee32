//! How long a pod has held a chip without using it.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_hal::Quantity::{self, CorePercent, CubePercent, OverallPercent, VectorPercent};
use npu_hal::{DeviceId, Sample};

use npu_agent_model::{ChipView, Moment, PodName, pods};

const LOADS: [Quantity; 4] = [CorePercent, VectorPercent, CubePercent, OverallPercent];

#[derive(Default)]
pub struct Idle(BTreeMap<DeviceId, BTreeMap<PodName, Stretch>>);

struct Stretch {
    /// The first of the readings in a row that showed no load.
    since: Option<Moment>,
    last_read: Moment,
}

/// Whether a pod's part of the chip has load, if the sample says. Shares have only the chip's.
fn busy(chip: &ChipView, pod: &PodName, sample: &Sample) -> Option<bool> {
    if !chip.is_split() {
        let busy = LOADS.iter().any(|load| sample.get(*load).is_some_and(|it| it > 0.0));
        return (busy || sample.get(CorePercent).is_some()).then_some(busy);
    }
    let loads = chip.partitions_of(pod).map(|own| {
        sample.partitions.iter().find(|it| it.number == own.partition.number)?.core_percent
    });
    let loads: Vec<_> = loads.collect::<Option<_>>()?;
    (!loads.is_empty()).then(|| loads.iter().any(|load| *load > 0.0))
}

impl Idle {
    pub fn record(&mut self, chip: &ChipView, sample: &Sample, max_gap: Duration, now: Moment) {
        let (pods, stretches) =
            (pods(&chip.holders), self.0.entry(chip.device.id.clone()).or_default());
        // The pod may have worked during a gap.
        stretches.retain(|pod, it| {
            pods.binary_search(pod).is_ok() && now.since(it.last_read) <= max_gap
        });
        for pod in pods {
            let Some(busy) = busy(chip, &pod, sample) else { continue };
            let since = stretches.get(&pod).and_then(|it| it.since);
            let since = (!busy).then(|| since.unwrap_or(now));
            stretches.insert(pod, Stretch { since, last_read: now });
        }
    }

    pub fn forget(&mut self, id: &DeviceId) {
        self.0.remove(id);
    }

    /// As of the last reading, if that was taken under this pod.
    pub fn under(&self, id: &DeviceId, pod: &PodName) -> Option<Duration> {
        let stretch = self.0.get(id)?.get(pod)?;
        Some(stretch.since.map_or(Duration::ZERO, |since| stretch.last_read.since(since)))
    }
}
