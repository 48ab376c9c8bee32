use serde::{Deserialize, Serialize};

use crate::{
    Device, Error, ErrorKind, FaultCode, FaultEvent, Group, Health, Partition, ResetChannel, Sample,
};

/// One accelerator driver, opened.
///
/// A method that takes a [`Slot`] and talks to the chip may block for minutes and cannot be
/// cancelled. Call those from threads that can be left behind, in a process that can crash.
pub trait Backend: Send + Sync {
    /// The chips that the driver knew of when it was opened. Talks to no chip.
    fn list(&self) -> Listing;

    /// Asks a chip what it is. The first call asks only for what offering it needs. Later ones
    /// fill in the rest, and whatever failed before.
    fn describe(&self, slot: Slot) -> Result<Device, Error>;

    /// The best guess at a chip that has not described itself, enough to list it as unfit.
    /// Talks to no chip.
    fn sketch(&self, slot: Slot) -> Option<Device>;

    /// The best guesses at chips that the host has and [`Self::list`] lacks, as far as their ids are
    /// known yet. Talks to no chip.
    fn unlisted(&self) -> Vec<Device> {
        Vec::new()
    }

    /// Asks a chip how it is.
    fn health(&self, slot: Slot) -> Result<Health, Error>;

    /// Whether [`Self::health`] also asks the card's controller, which must not be asked often and
    /// can be silent while the chip works. Talks to no chip.
    fn health_needs_controller(&self) -> bool {
        false
    }

    /// What [`Self::health`] can say without that controller. Without the codes, its alarm means nothing.
    fn health_without_controller(&self, slot: Slot) -> Result<Health, Error> {
        self.health(slot)
    }

    /// The slot of the chip that this slot's address reaches now, in calls and in events. It is
    /// another one if the driver has renumbered its chips, or `Denied` if that chip is not listed.
    fn resolve(&self, slot: Slot) -> Result<Slot, Error> {
        Ok(slot)
    }

    /// Reads one group of a chip's measurements.
    fn sample(&self, slot: Slot, group: Group) -> Sample;

    /// Sends fault events to `sink` until the process ends. Events can be lost, so poll too.
    /// After an error it may be tried again.
    fn subscribe(&self, sink: EventSink) -> Result<(), Error>;

    /// The driver's own words for a fault.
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

    /// Puts a described chip in the modes that were asked for at open, where it is not in them.
    /// After an error, call it again later.
    fn prepare(&self, _slot: Slot) -> Result<(), Error> {
        Ok(())
    }

    /// A described chip's partitions, whoever made them, by number.
    fn partitions(&self, _slot: Slot) -> Result<Vec<Partition>, Error> {
        Ok(Vec::new())
    }

    /// Makes a partition of the template of this name. The caller chooses its number, and so can
    /// store it first. After an error it may exist all the same.
    fn make_partition(&self, _slot: Slot, _number: u32, _template: &str) -> Result<(), Error> {
        Err(Error::new(ErrorKind::Unsupported, "make partition", "this backend has none"))
    }

    /// Destroys one partition. After an error it may be gone all the same.
    fn destroy_partition(&self, _slot: Slot, _number: u32) -> Result<(), Error> {
        Err(Error::new(ErrorKind::Unsupported, "destroy partition", "this backend has none"))
    }

    /// What has changed on the host, if only opening the driver afresh would show it.
    /// Talks to no chip.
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
