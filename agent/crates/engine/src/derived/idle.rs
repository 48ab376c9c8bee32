//! How long a pod has held a chip without using it.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_agent_model::{ChipView, Moment, PodName, pods};
use npu_hal::Quantity::{self, CorePercent, CubePercent, OverallPercent, VectorPercent};
use npu_hal::{DeviceId, Sample};

const LOADS: [Quantity; 4] = [CorePercent, VectorPercent, CubePercent, OverallPercent];

#[derive(Clone, Default)]
pub struct Idle(BTreeMap<DeviceId, BTreeMap<PodName, PodLoad>>);

#[derive(Clone)]
/// What the readings of one chip have shown while one pod held it.
struct PodLoad {
    /// When the current run of readings without load began. `None` if the latest one showed load.
    idle_since: Option<Moment>,
    last_read: Moment,
}

/// Whether the pod's part of the chip has load, or `None` if the sample does not say. Only vNPUs have
/// a load of their own, so a pod with a share is judged by the load of the whole chip.
fn is_busy(chip: &ChipView, pod: &PodName, sample: &Sample) -> Option<bool> {
    if chip.is_split() { vnpus_are_busy(chip, pod, sample) } else { chip_is_busy(sample) }
}

fn chip_is_busy(sample: &Sample) -> Option<bool> {
    if LOADS.iter().any(|load| sample.get(*load).is_some_and(|percent| percent > 0.0)) {
        return Some(true);
    }
    // The chip counts as idle only if the load of its cores was read.
    sample.get(CorePercent).map(|_| false)
}

/// `None` if the pod has no vNPU on the chip, or the sample lacks the load of one of them.
fn vnpus_are_busy(chip: &ChipView, pod: &PodName, sample: &Sample) -> Option<bool> {
    let mut loads = Vec::new();
    for vnpu in chip.partitions_of(pod) {
        let number = vnpu.partition.number;
        let reading = sample.partitions.iter().find(|reading| reading.number == number)?;
        loads.push(reading.core_percent?);
    }
    if loads.is_empty() { None } else { Some(loads.iter().any(|percent| *percent > 0.0)) }
}

impl Idle {
    pub fn record(&mut self, chip: &ChipView, sample: &Sample, max_gap: Duration, now: Moment) {
        let holders = pods(&chip.holders);
        let loads = self.0.entry(chip.device.id.clone()).or_default();
        // A pod may have worked during a gap in the readings, so its idle time starts again.
        loads.retain(|pod, load| {
            holders.binary_search(pod).is_ok() && now.since(load.last_read) <= max_gap
        });
        for pod in holders {
            let Some(busy) = is_busy(chip, &pod, sample) else { continue };
            let load = loads.entry(pod).or_insert(PodLoad { idle_since: None, last_read: now });
            load.last_read = now;
            if busy {
                load.idle_since = None;
            } else if load.idle_since.is_none() {
                load.idle_since = Some(now);
            }
        }
    }

    pub fn forget(&mut self, id: &DeviceId) {
        self.0.remove(id);
    }

    /// How long the pod had left the chip idle at the latest reading. `None` if there has been no
    /// reading while the pod held the chip.
    pub fn under(&self, id: &DeviceId, pod: &PodName) -> Option<Duration> {
        let load = self.0.get(id)?.get(pod)?;
        Some(load.idle_since.map_or(Duration::ZERO, |since| load.last_read.since(since)))
    }
}
