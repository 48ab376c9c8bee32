//! Keeps each chip's readings of the last 10 minutes, in memory. It only copies
//! readings that are taken anyway.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use npu_agent_model::{Fresh, Moment, Readings, Snapshot, Timestamp, Timing, die_id};
use npu_hal::{Device, DeviceId, EccCounter, Group, Quantity};

use crate::point::{COLUMNS, Point, Recording, Values};

const SPAN: Duration = Duration::from_secs(600);
/// The newest points are one poll apart, and the others at least `STEP`.
const DENSE_POINTS: usize = 20;
const STEP: Duration = Duration::from_secs(5);
const GROUPS: [Group; 4] = [Group::Utilization, Group::Sensors, Group::Memory, Group::Ecc];

#[derive(Default)]
pub struct Recorder(BTreeMap<DeviceId, Ring>);

#[derive(Default)]
pub struct Ring {
    die_id: Option<String>,
    /// When the newest sample that has been copied was taken.
    copied: Option<Moment>,
    /// NaN stands for a value that was not read, which takes a quarter of the memory of [`Values`].
    points: VecDeque<(Moment, [f32; COLUMNS.len()])>,
}

fn values(fresh: &Fresh, device: &Device) -> Values {
    let ecc = |counter| fresh.get(Quantity::Ecc(device.main_memory?, counter));
    [
        fresh.get(Quantity::CorePercent),
        fresh.get(Quantity::Celsius),
        fresh.get(Quantity::HbmCelsius),
        fresh.get(Quantity::CoreMegahertz),
        fresh.get(Quantity::RatedCoreMegahertz),
        fresh.get(Quantity::Watts),
        fresh.get(Quantity::Volts),
        fresh.main_memory(device).0,
        ecc(EccCounter::SingleBit),
        ecc(EccCounter::DoubleBit),
    ]
}

impl Recorder {
    /// Copies the readings that are new.
    pub fn copy(&mut self, snapshot: &Snapshot, readings: &Readings, timing: &Timing, now: Moment) {
        self.0.retain(|id, _| snapshot.chip(id).is_some());
        for device in snapshot.chips.iter().map(|chip| &chip.device) {
            let Some(chip) = readings.of(&device.id) else { continue };
            let taken = GROUPS.iter().filter_map(|group| chip.samples.get(group));
            let Some(newest) = taken.map(|(taken, _)| *taken).max() else { continue };
            let ring = self.0.entry(device.id.clone()).or_default();
            ring.follow_chip(die_id(device));
            if ring.copied.replace(newest) != Some(newest) {
                let fresh = readings.fresh(&device.id, timing, now);
                ring.add(newest, values(&fresh, device), timing.poll_interval);
            }
        }
    }

    pub fn ring(&self, chip: &DeviceId) -> Option<&Ring> {
        self.0.get(chip)
    }
}

impl Ring {
    /// The readings of the slot's former chip say nothing about its new one.
    fn follow_chip(&mut self, die_id: Option<&str>) {
        if self.die_id.as_deref() != die_id {
            if self.die_id.is_some() {
                self.points.clear();
            }
            self.die_id = die_id.map(str::to_owned);
        }
    }

    pub fn add(&mut self, at: Moment, values: Values, poll_interval: Duration) {
        if values.iter().all(Option::is_none) {
            return;
        }
        let values = values.map(|value| value.map_or(f32::NAN, |value| value as f32));
        match self.points.back_mut() {
            // The groups of one poll arrive one after the other.
            Some((last, old)) if at.since(*last) <= poll_interval / 2 => *old = values,
            _ => self.points.push_back((at, values)),
        }
        if let Some(before) = self.points.len().checked_sub(DENSE_POINTS + 2)
            && self.points[before + 1].0.since(self.points[before].0) < STEP
        {
            self.points.remove(before + 1);
        }
        while self.points.front().is_some_and(|(first, _)| at.since(*first) > SPAN) {
            self.points.pop_front();
        }
    }

    /// The points of the 10 minutes up to `end`, each with its milliseconds before that.
    fn rows(&self, end: Moment) -> impl Iterator<Item = (u64, Values)> {
        let within = self.points.iter().filter(move |(at, _)| *at <= end && end.since(*at) <= SPAN);
        // Rounding removes the digits that the conversion from `f32` makes up.
        let widen = |value: f32| value.is_finite().then(|| (f64::from(value) * 1e3).round() / 1e3);
        within.map(move |(at, values)| (end.since(*at).as_millis() as u64, values.map(widen)))
    }

    pub fn points(&self, now: Timestamp) -> Vec<Point> {
        let point = |(before, values)| Point::new(now.unix_ms.saturating_sub(before), values);
        self.rows(now.at).map(point).collect()
    }

    /// `None` if there are no readings.
    pub fn recording(&self, id: u64, now: Timestamp) -> Option<Recording> {
        let rows: Vec<_> = self.rows(now.at).map(|(before, row)| (before, row.to_vec())).collect();
        let columns = COLUMNS.map(str::to_owned).to_vec();
        (!rows.is_empty()).then_some(Recording { id, unix_ms: now.unix_ms, columns, rows })
    }
}
