use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::{
    Device, Error, ErrorKind, FaultCode, FaultEvent, Group, Health, Partition, ResetChannel, Sample,
};

/// One accelerator driver, opened.
///
/// A method that takes a [`Slot`] and talks to the chip may block for minutes and cannot be
/// cancelled. Call such methods from threads that can be abandoned, in a process that can safely
/// crash.
pub trait Backend: Send + Sync {
    /// The chips that the driver knew of when it was opened. Talks to no chip.
    fn list(&self) -> Listing;

    /// Reads a chip's identity. The first call reads only what is needed to offer the chip. Later
    /// calls read the rest, and retry whatever failed before.
    fn describe(&self, slot: Slot) -> Result<Device, Error>;

    /// A best-effort description of a chip for which `describe` has not succeeded, enough to list
    /// it as unhealthy. Talks to no chip.
    fn sketch(&self, slot: Slot) -> Option<Device>;

    /// Best-effort descriptions of the chips that the host has but [`Self::list`] omits, for those
    /// whose ids are known so far. Talks to no chip.
    fn unlisted(&self) -> Vec<Device> {
        Vec::new()
    }

    /// Reads a chip's health.
    fn health(&self, slot: Slot) -> Result<Health, Error>;

    /// Whether [`Self::health`] also asks the card's controller, which must not be asked often and
    /// can be silent while the chip works. Talks to no chip.
    fn health_needs_controller(&self) -> bool {
        false
    }

    /// Like [`Self::health`], but without asking the card's controller. The alarm in the result is
    /// meaningful only if the fault codes could be read.
    fn health_without_controller(&self, slot: Slot) -> Result<Health, Error> {
        self.health(slot)
    }

    /// Like [`Self::health_without_controller`], but a chip without an alarm may be reported as
    /// having no fault codes, without reading them. That misses a fault too slight to raise an
    /// alarm, so read the full health now and then, and whenever a fault is known or suspected.
    fn quick_health(&self, slot: Slot) -> Result<Health, Error> {
        self.health_without_controller(slot)
    }

    /// The slot of the chip that this slot's address now refers to, in calls and in events. It
    /// differs from `slot` if the driver has renumbered its chips. The error is `Denied` if that
    /// chip is not listed.
    fn resolve(&self, slot: Slot) -> Result<Slot, Error> {
        Ok(slot)
    }

    /// Reads one group of a chip's measurements.
    fn sample(&self, slot: Slot, group: Group) -> Sample;

    /// Sends fault events to `sink` until the process ends. Events can be lost, so poll too.
    /// After an error it may be tried again.
    fn subscribe(&self, sink: EventSink) -> Result<(), Error>;

    /// The driver's description of a fault code.
    fn fault_text(&self, _slot: Slot, _code: FaultCode) -> Option<String> {
        None
    }

    /// Resets a chip, and with it every chip of its reset group. No work may be on any of them.
    /// Success proves little: wait for [`Self::booted`], then check health.
    fn reset(&self, _slot: Slot, _channel: ResetChannel) -> Result<(), Error> {
        Err(Error::new(ErrorKind::Unsupported, "reset", "this backend cannot reset"))
    }

    /// Puts a chip back on the bus, after a reset that was cut short, perhaps in another process.
    /// The chip need not be listed, and one that is on the bus is not disturbed.
    fn rescan(&self, _device: &Device) -> Result<(), Error> {
        Ok(())
    }

    /// Whether a chip has finished booting.
    fn booted(&self, _slot: Slot) -> Result<bool, Error> {
        Ok(true)
    }

    /// Applies to a described chip any modes that were requested when the backend was opened and
    /// are not yet set. After an error, call it again later.
    fn prepare(&self, _slot: Slot) -> Result<(), Error> {
        Ok(())
    }

    /// A described chip's partitions, whoever created them, in order of number.
    fn partitions(&self, _slot: Slot) -> Result<Vec<Partition>, Error> {
        Ok(Vec::new())
    }

    /// When a device node last appeared on the host or was removed, if that is known. Each
    /// partition has a device node, so this hints that [`Self::partitions`] may have changed.
    /// Talks to no chip.
    fn device_nodes_changed(&self) -> Option<SystemTime> {
        None
    }

    /// Creates a partition from the named template. The caller chooses the number, so that it can
    /// store the number first. The partition may exist even if this returns an error.
    fn make_partition(&self, _slot: Slot, _number: u32, _template: &str) -> Result<(), Error> {
        Err(Error::new(ErrorKind::Unsupported, "make partition", "this backend has none"))
    }

    /// Destroys one partition. The partition may be gone even if this returns an error.
    fn destroy_partition(&self, _slot: Slot, _number: u32) -> Result<(), Error> {
        Err(Error::new(ErrorKind::Unsupported, "destroy partition", "this backend has none"))
    }

    /// Describes a change on the host that the backend can pick up only by being reopened, if there
    /// is one. Talks to no chip.
    fn outdated(&self) -> Option<String>;
}

/// Runs on a thread of the driver's, so it must neither block nor panic.
pub type EventSink = Box<dyn Fn(Slot, FaultEvent) + Send + Sync>;

/// A chip's handle in one open [`Backend`]. It means nothing to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub u32);

/// The driver's table of chips.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Listing {
    #[serde(skip)]
    pub slots: Vec<Slot>,
    /// Cards or chips that the host has and the driver cannot address, usually because they are
    /// booting.
    pub pending: usize,
    pub driver_version: Option<String>,
}
