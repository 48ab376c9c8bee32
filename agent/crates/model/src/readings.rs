//! The latest measurements. They are published apart from the snapshot, so that a new temperature
//! does not wake the tasks that only need health.

use std::collections::BTreeMap;
use std::sync::Arc;

use npu_hal::{
    Detail, Device, DeviceId, EccRecord, ErrorKind, Group, Health, OpticalModule, PartitionUse,
    Process, Quantity, Sample,
};

use crate::observation::Observation;
use crate::time::Moment;
use crate::timing::Timing;

/// Each scrape clones this, so the samples are shared.
#[derive(Clone, Default)]
pub struct Readings(BTreeMap<DeviceId, ChipReadings>);

#[derive(Clone, Default)]
pub struct ChipReadings {
    pub samples: BTreeMap<Group, (Moment, Arc<Sample>)>,
    /// Failed calls, by the name of the call.
    pub errors: BTreeMap<String, u64>,
}

/// The samples of one chip that are young enough to show.
#[derive(Default)]
pub struct Fresh<'a>(Vec<&'a Sample>);

impl Readings {
    /// `measured` is when the observation was made.
    pub fn record(&mut self, observation: &Observation, measured: Moment) {
        let (id, errors) = match observation {
            Observation::Sample(id, _, sample, _) => (id, sample.errors.as_slice()),
            Observation::Health(id, Err(error) | Ok(Health::Present { codes: Err(error), .. }))
                if error.kind != ErrorKind::Unsupported =>
            {
                (id, std::slice::from_ref(error))
            }
            _ => return,
        };
        let chip = self.0.entry(id.clone()).or_default();
        for error in errors {
            *chip.errors.entry(error.call.clone()).or_default() += 1;
        }
        if let Observation::Sample(_, group, sample, _) = observation {
            chip.samples.insert(*group, (measured, Arc::new(sample.clone())));
        }
    }

    pub fn of(&self, id: &DeviceId) -> Option<&ChipReadings> {
        self.0.get(id)
    }

    pub fn fresh(&self, id: &DeviceId, timing: &Timing, now: Moment) -> Fresh<'_> {
        let samples = self.of(id).into_iter().flat_map(|chip| &chip.samples);
        let young =
            samples.filter(|(group, (taken, _))| now.since(*taken) <= timing.max_age(**group));
        Fresh(young.map(|(_, (_, sample))| sample.as_ref()).collect())
    }
}

impl Fresh<'_> {
    pub fn get(&self, quantity: Quantity) -> Option<f64> {
        self.0.iter().find_map(|sample| sample.get(quantity))
    }

    pub fn values(&self) -> impl Iterator<Item = (Quantity, f64)> {
        self.0.iter().flat_map(|sample| &sample.values).copied()
    }

    pub fn ecc_records(&self) -> Option<&[EccRecord]> {
        self.0.iter().find_map(|sample| sample.ecc_records.as_deref())
    }

    pub fn optics(&self) -> impl Iterator<Item = &OpticalModule> {
        self.0.iter().flat_map(|sample| &sample.optics)
    }

    pub fn details(&self) -> impl Iterator<Item = &Detail> {
        self.0.iter().flat_map(|sample| &sample.details)
    }

    pub fn processes(&self) -> Option<&[Process]> {
        self.0.iter().find_map(|sample| sample.processes.as_deref())
    }

    pub fn partition(&self, number: u32) -> Option<&PartitionUse> {
        self.0.iter().flat_map(|sample| &sample.partitions).find(|vnpu| vnpu.number == number)
    }

    /// Used and total MiB of the memory that models live in.
    pub fn main_memory(&self, device: &Device) -> (Option<f64>, Option<f64>) {
        let Some(memory) = device.main_memory else { return (None, None) };
        (self.get(Quantity::UsedMebibytes(memory)), self.get(Quantity::TotalMebibytes(memory)))
    }
}
