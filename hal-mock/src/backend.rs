//! The mock as a `Backend`: the real Ascend backend, linked to this crate's own DCMI functions, so
//! that it always behaves like the shared library.
#![allow(unsafe_code)]

use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use npu_hal::ascend::{Ascend, Options};
use npu_hal::{
    Access, Backend, Device, Error, EventSink, FaultCode, Group, Health, Host, Listing, Partition,
    ResetChannel, Sample, Slot,
};

use crate::{Machine, driver};

/// Opens the machine in `dir`. As with the real driver, a process can open only one.
pub fn open_backend(dir: &Path, options: Options) -> Result<Box<dyn Backend>> {
    let machine = Machine::open(dir)?;
    let host = Host::new(machine.host_root());
    let missing = machine.spec().missing_symbols.clone();
    driver::attach(machine)?;
    let find = |name: &str| {
        if missing.iter().any(|gone| gone == name) {
            std::ptr::null()
        } else {
            driver::symbol(name)
        }
    };
    // SAFETY: these are the functions that the shared library exports.
    Ok(Box::new(Simulated(unsafe { Ascend::linked(host, &find) }?.with(options))))
}

struct Simulated(Ascend);

/// The simulated machine's files do not exist on the real host, but pods must still start. This
/// drops the file mounts and points the device nodes at `/dev/null`.
fn forget_host_files(access: &mut Access) {
    access.files.clear();
    for node in &mut access.nodes {
        node.host = "/dev/null".into();
    }
}

fn without_host_files(mut device: Device) -> Device {
    forget_host_files(&mut device.access);
    device
}

impl Backend for Simulated {
    fn list(&self) -> Listing {
        self.0.list()
    }

    fn describe(&self, slot: Slot) -> Result<Device, Error> {
        self.0.describe(slot).map(without_host_files)
    }

    fn sketch(&self, slot: Slot) -> Option<Device> {
        self.0.sketch(slot).map(without_host_files)
    }

    fn unlisted(&self) -> Vec<Device> {
        self.0.unlisted().into_iter().map(without_host_files).collect()
    }

    fn health(&self, slot: Slot) -> Result<Health, Error> {
        self.0.health(slot)
    }

    fn health_needs_controller(&self) -> bool {
        self.0.health_needs_controller()
    }

    fn health_without_controller(&self, slot: Slot) -> Result<Health, Error> {
        self.0.health_without_controller(slot)
    }

    fn quick_health(&self, slot: Slot) -> Result<Health, Error> {
        self.0.quick_health(slot)
    }

    fn resolve(&self, slot: Slot) -> Result<Slot, Error> {
        self.0.resolve(slot)
    }

    fn sample(&self, slot: Slot, group: Group) -> Sample {
        self.0.sample(slot, group)
    }

    fn subscribe(&self, sink: EventSink) -> Result<(), Error> {
        self.0.subscribe(sink)
    }

    fn fault_text(&self, slot: Slot, code: FaultCode) -> Option<String> {
        self.0.fault_text(slot, code)
    }

    fn reset(&self, slot: Slot, channel: ResetChannel) -> Result<(), Error> {
        self.0.reset(slot, channel)
    }

    fn rescan(&self, device: &Device) -> Result<(), Error> {
        self.0.rescan(device)
    }

    fn booted(&self, slot: Slot) -> Result<bool, Error> {
        self.0.booted(slot)
    }

    fn prepare(&self, slot: Slot) -> Result<(), Error> {
        self.0.prepare(slot)
    }

    fn partitions(&self, slot: Slot) -> Result<Vec<Partition>, Error> {
        let mut all = self.0.partitions(slot)?;
        for partition in &mut all {
            forget_host_files(&mut partition.access);
        }
        Ok(all)
    }

    fn device_nodes_changed(&self) -> Option<SystemTime> {
        self.0.device_nodes_changed()
    }

    fn make_partition(&self, slot: Slot, number: u32, template: &str) -> Result<(), Error> {
        self.0.make_partition(slot, number, template)
    }

    fn destroy_partition(&self, slot: Slot, number: u32) -> Result<(), Error> {
        self.0.destroy_partition(slot, number)
    }

    fn outdated(&self) -> Option<String> {
        self.0.outdated()
    }
}
