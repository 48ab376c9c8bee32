//! What the core is told.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use npu_hal::{
    Device, DeviceId, Error, FaultCode, FaultEvent, Group, Health, Listing, Partition, Sample,
};
use serde::{Deserialize, Serialize};

use super::{
    BackendKind, DriverState, Grant, Latencies, PartitionOrder, PodEnd, Policy, ResetReport, Word,
};

/// News from the driver.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Observation {
    Described(Box<Device>),
    /// Sent once the driver is open and its chips have had time to answer, then on change.
    Roster(Roster),
    Health(DeviceId, Result<Health, Error>),
    /// A poll in which the chip answered, and which says nothing of its faults.
    Answered(DeviceId),
    /// Why the faults of the card's controller are not among those polled; `None` while they are.
    ControllerSilent(DeviceId, Option<String>),
    /// The driver as a whole has just been seen to answer slowly.
    Slow(BackendKind),
    Event(DeviceId, FaultEvent),
    Sample(DeviceId, Group, Sample),
    FaultText(DeviceId, FaultCode, String),
    /// Sent only by a probe that was started to check a reset.
    Booted(DeviceId),
    Reset(ResetReport),
    Rescanned(DeviceId, Result<(), Error>),
    /// Each probe sends it between a chip's first `Described` and `Health`, then after each order
    /// and on change.
    Partitions(DeviceId, Result<Vec<Partition>, Error>),
    PartitionDone(PartitionOrder, Result<(), Error>),
    /// A chip's `Modes` rule out share-count, soft-share-dir, dynamic-vnpu, mixed-insert or
    /// single-die. The supervisor ends a starting agent with these words; nothing else checks that.
    Conflict(String),
    /// Why a chip is not yet in the modes that the settings ask for; `None` once it is.
    Unprepared(DeviceId, Option<String>),
    /// All that a source has now, or `None` if it has long been silent.
    Alarms(super::Source, Option<Vec<super::Alarm>>),
    Origin(super::Source, super::Origin),
    /// The calls that have returned since the last such report.
    Timed(Latencies),
    /// The host has changed in a way that only opening the driver afresh would show.
    Outdated(BackendKind, String),
    /// A probe's last word: why it cannot work. It is for that probe's supervisor.
    Unavailable(String),
}

impl Observation {
    /// The one chip that it is about.
    pub fn chip(&self) -> Option<&DeviceId> {
        match self {
            Self::Described(device) => Some(&device.id),
            Self::PartitionDone(order, _) => Some(order.chip()),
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    pub driver: BackendKind,
    pub listing: Listing,
    pub described: Vec<DeviceId>,
    /// Guesses at chips that have not described themselves.
    pub sketches: Vec<Device>,
    /// Listed chips of which not even the id is known.
    pub unidentified: usize,
    /// Guesses at chips that the host has and the driver does not list. They count as pending too.
    pub unlisted: Vec<Device>,
    /// The probe's addresses no longer reach the chips that they did.
    pub renumbered: bool,
    /// Why faults are found by polling alone.
    pub no_events: Option<Error>,
}

impl Roster {
    /// The chips to which the probe's calls can go.
    pub fn addressable(&self) -> impl Iterator<Item = &DeviceId> {
        let sketched = self.sketches.iter().map(|device| &device.id);
        self.described.iter().chain(sketched).filter(|_| !self.renumbered)
    }

    /// The cards or chips that are not up, and whose ids are not known.
    pub fn unnamed(&self) -> usize {
        self.listing.pending.saturating_sub(self.unlisted.len())
    }

    /// Whether a chip that has not described itself may yet do so.
    pub fn awaits(&self, id: &DeviceId) -> bool {
        !self.described.contains(id)
            && (self.unidentified > 0 || self.sketches.iter().any(|it| it.id == *id))
    }
}

/// A container that kubelet has given a chip.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Holder {
    pub namespace: String,
    pub pod: String,
    pub container: String,
}

impl Holder {
    pub fn pod_name(&self) -> PodName {
        PodName { namespace: self.namespace.clone(), name: self.pod.clone() }
    }
}

/// Each pod once, by name.
pub fn pods(holders: &[Holder]) -> Vec<PodName> {
    Vec::from_iter(holders.iter().map(Holder::pod_name).collect::<BTreeSet<_>>())
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for PodName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pod_name().fmt(f)
    }
}

pub enum Input {
    Policy(Arc<Policy>),
    Cluster(Word),
    HostLinks(super::HostLinks),
    /// From now on these ids of kubelet's stand for these chips, or else for themselves.
    Granted(Vec<(DeviceId, Option<Grant>)>),
    /// Every pod that kubelet lists. It comes just before `Holders`.
    Listed(BTreeSet<PodName>),
    /// Kubelet has just been granted these chips, or shares or partitions of them.
    Allocated(Vec<DeviceId>),
    /// The memory of this number is on disk, or else why the latest is not.
    Stored(Result<u64, String>),
    /// The agent itself has not run for this long, so what the driver said meanwhile is still unread.
    Stalled(std::time::Duration),
    Driver(Observation),
    DriverNotOpen(BackendKind, DriverState),
    /// Every container that uses a claim, with the claim's name. It comes just before `Holders`.
    Claimants(Vec<(String, Holder)>),
    /// The pod of this uid.
    PodEnded(String, PodEnd),
    /// The lease of this key.
    LeaseEnded(String),
    /// Whoever asked for the lease of this key has given up.
    Abandoned(String),
    /// Every id that kubelet has given out, or else why it could not say.
    Holders(Result<Vec<(DeviceId, Holder)>, String>),
}
