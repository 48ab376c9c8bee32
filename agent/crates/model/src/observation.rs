//! What a probe reports.

use npu_hal::{
    BackendKind, Device, DeviceId, Error, FaultCode, FaultEvent, Group, Health, Listing, Partition,
    Sample,
};
use serde::{Deserialize, Serialize};

use crate::alarm::{Alarm, Origin, Source};
use crate::latency::Latencies;
use crate::partition_command::PartitionCommand;
use crate::reset::ResetReport;
use crate::time::Uptime;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Observation {
    Described(Box<Device>),
    /// Sent once the driver is open and its chips have had time to answer, then on each change.
    Discovery(Discovery),
    Health(DeviceId, Result<Health, Error>),
    /// The chip answered a poll that says nothing about its faults.
    Answered(DeviceId),
    /// Why polls lack the faults of the card's controller, or `None` once they include them again.
    ControllerSilent(DeviceId, Option<String>),
    /// The driver as a whole has just answered slowly.
    Slow(BackendKind),
    Event(DeviceId, FaultEvent),
    /// Readings of one group, and when they were measured.
    Sample(DeviceId, Group, Sample, Uptime),
    FaultText(DeviceId, FaultCode, String),
    /// Sent only by a probe that was started to check a reset.
    Booted(DeviceId),
    Reset(ResetReport),
    Rescanned(DeviceId, Result<(), Error>),
    /// Each probe sends this between a chip's first `Described` and its first `Health`, and then
    /// after each command and on each change.
    Partitions(DeviceId, Result<Vec<Partition>, Error>),
    PartitionDone(PartitionCommand, Result<(), Error>),
    /// A chip does not support share-count, soft-share-dir, dynamic-vnpu, mixed-insert or
    /// single-die. If the agent is still starting, the supervisor stops it with this message.
    Conflict(String),
    /// Why a chip is not yet in the modes that the settings ask for, or `None` once it is.
    Unprepared(DeviceId, Option<String>),
    /// All of a source's active alarms, or `None` if it has not answered for a long time.
    Alarms(Source, Option<Vec<Alarm>>),
    Origin(Source, Origin),
    /// The driver calls that have returned since the last such report.
    Timed(Latencies),
    /// The host has changed in a way that the driver only shows after it is opened again.
    Outdated(BackendKind, String),
    /// Why the probe cannot work. It is the probe's last message, and is for its supervisor.
    Unavailable(String),
}

impl Observation {
    /// The one chip that it is about.
    pub fn chip(&self) -> Option<&DeviceId> {
        match self {
            Self::Described(device) => Some(&device.id),
            Self::PartitionDone(command, _) => Some(command.chip()),
            Self::Health(id, _)
            | Self::Answered(id)
            | Self::ControllerSilent(id, _)
            | Self::Event(id, _)
            | Self::Sample(id, ..)
            | Self::FaultText(id, ..)
            | Self::Booted(id)
            | Self::Rescanned(id, _)
            | Self::Partitions(id, _)
            | Self::Unprepared(id, _) => Some(id),
            _ => None,
        }
    }
}

/// The chips that a probe has found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Discovery {
    pub driver: BackendKind,
    pub listing: Listing,
    pub described: Vec<DeviceId>,
    /// Provisional descriptions of listed chips that have not answered yet.
    pub sketches: Vec<Device>,
    /// The number of listed chips whose id is not known.
    pub unidentified: usize,
    /// Provisional descriptions of chips that the host has and the driver does not list.
    /// `listing.pending` counts them too.
    pub unlisted: Vec<Device>,
    /// The probe's addresses no longer reach the same chips as when it opened the driver.
    pub renumbered: bool,
    /// Why faults are found by polling alone.
    pub no_events: Option<Error>,
}

impl Discovery {
    /// The chips that the probe's calls can reach.
    pub fn addressable(&self) -> impl Iterator<Item = &DeviceId> {
        let sketched = self.sketches.iter().map(|device| &device.id);
        self.described.iter().chain(sketched).filter(|_| !self.renumbered)
    }

    /// The number of cards or chips that are not up, and whose ids are not known.
    pub fn unnamed(&self) -> usize {
        self.listing.pending.saturating_sub(self.unlisted.len())
    }

    /// Whether a chip has not been described and still may be.
    pub fn awaits(&self, id: &DeviceId) -> bool {
        !self.described.contains(id)
            && (self.unidentified > 0 || self.sketches.iter().any(|sketch| sketch.id == *id))
    }
}
