//! Everything that the core can be told.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use npu_hal::{BackendKind, DeviceId, FaultCode};

use crate::acceptance::TestReport;
use crate::containers::ContainerReport;
use crate::eviction::{EvictionAnswer, EvictionAttempt};
use crate::host_link::HostLinks;
use crate::ids::KubeletId;
use crate::inventory::DriverState;
use crate::lease::PodEnd;
use crate::level::Level;
use crate::observation::Observation;
use crate::pause::PauseSource;
use crate::permit::Permit;
use crate::pod::{ContainerRef, PodName, Pods};
use crate::policy::Policy;

pub enum Input {
    Policy(Arc<Policy>),
    Driver(Observation),
    DriverNotOpen(BackendKind, DriverState),
    HostLinks(HostLinks),
    Operator(OperatorEdit),
    Pods(PodFacts),
    Permit(Permit),
    /// The node's pods, each time that the watch shows a change.
    Watched(Pods),
    /// The watch's pods from before kubelet was asked for the `Holders` that have just come.
    ListedAfter(Pods),
    /// Exactly these chips are no longer counted in the node's allocatable or its ResourceSlices.
    Withdrawn(BTreeSet<DeviceId>),
    /// The answer to a request that was sent, even if the snapshot no longer asks for it.
    EvictionAnswered(Box<EvictionAttempt>, EvictionAnswer),
    /// From now on each of these ids stands for the mapped chip. Without a mapping, it stands for
    /// the chip that it is named after.
    IdsMapped(Vec<(KubeletId, Option<IdMapping>)>),
    /// Kubelet's Allocate call for these ids has just been answered.
    Allocated(Vec<KubeletId>),
    /// Every pod that kubelet lists. It comes just before `Holders`.
    Listed(BTreeSet<PodName>),
    /// Every container that uses a claim, with the claim's name. It comes just before `Holders`.
    Claimants(Vec<(String, ContainerRef)>),
    /// Every id that kubelet has given out, or the text of the error from asking it.
    Holders(Result<Vec<(KubeletId, ContainerRef)>, String>),
    /// The pod with this UID has ended.
    PodEnded(String, PodEnd),
    /// The lease with this key has ended.
    LeaseEnded(String),
    /// The caller that asked for the lease with this key has given up.
    Abandoned(String),
    /// From the client of Docker and containerd.
    Containers(ContainerReport),
    /// The state of this revision is on disk, or the text of the error from writing the latest.
    Stored(Result<u64, String>),
    /// The agent did not run for this long, so the driver's reports from that time are still unread.
    Stalled(Duration),
    Test(TestReport),
}

/// A change that an operator has made through the cluster's objects, or to the whole node.
#[derive(Debug, PartialEq)]
pub enum OperatorEdit {
    /// Exactly these chips are cordoned by the node's annotation.
    Cordoned(BTreeSet<DeviceId>),
    /// A separation that the vendor's plugin or an operator wrote into the node's ConfigMap.
    Adopt {
        chip: DeviceId,
        /// The die id of the chip that earned it, if known. That chip may have left the slot.
        die_id: Option<String>,
        code: FaultCode,
        level: Level,
        unix_ms: Option<u64>,
    },
    /// Every separation in the node's ConfigMap has been adopted.
    AdoptionDone,
    Release(DeviceId),
    Paused(PauseSource, bool),
    /// Whether a recovered chip, or its network, waits for an operator.
    Awaiting {
        chip: DeviceId,
        network: bool,
        held: bool,
    },
}

/// What the API server knows about the node's pods, and kubelet's listing may lack.
#[derive(Debug, PartialEq)]
pub enum PodFacts {
    /// A pod that is bound to the node and may be about to use any chip.
    Arriving(Option<PodName>),
    /// The unfinished pods with devices that kubelet has admitted. `None` until they have been read.
    Admitted(Option<BTreeSet<PodName>>),
}

/// The chip that Volcano chose for a pod, where kubelet may have chosen another chip's id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IdMapping {
    pub chip: DeviceId,
    pub pod: PodName,
    pub uid: String,
}

/// No chip is in it twice.
pub type IdMappings = Arc<BTreeMap<KubeletId, IdMapping>>;
