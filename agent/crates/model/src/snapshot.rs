//! What the core has decided, for every output to read.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use npu_hal::{BackendKind, Device, DeviceId, Error, Partition};

use crate::acceptance::{TestHistory, TestOrder};
use crate::alarm::{Alarm, Origins, Source};
use crate::condition::ReportedHealth;
use crate::container_view::ContainersView;
use crate::eviction::EvictionViews;
use crate::fault_count::FaultCount;
use crate::host_link::HostLinks;
use crate::ids::KubeletId;
use crate::input::IdMappings;
use crate::inventory::{DriverState, ReopenReason};
use crate::lease::{Lease, Leases};
use crate::level::{Impact, Level};
use crate::mode::Mode;
use crate::pause::Pause;
use crate::permit::PermitNeed;
use crate::pod::{ContainerRef, PodName};
use crate::readiness::WantedConditions;
use crate::reason::{Cause, EndCondition, Reason};
use crate::reset::ResetCounts;
use crate::time::{Moment, Timestamp};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    /// The drivers that the settings ask for.
    pub drivers: BTreeMap<BackendKind, DriverView>,
    /// The first of them that the host has devices for. A bare number names one of its chips.
    pub primary: Option<BackendKind>,
    /// The primary driver's.
    pub driver_version: Option<String>,
    /// The resources of stored chips that are left out of `chips` until they have had time to answer.
    pub awaited: BTreeSet<String>,
    /// The agent began without state, and has not adopted the separations in its ConfigMap yet.
    pub first_start: bool,
    pub pause: Option<Pause>,
    /// `None` unless `container-recovery` is in use.
    pub containers: Option<ContainersView>,
    /// The acceptance test that may have processes now.
    pub test: Option<TestOrder>,
    pub permit_need: PermitNeed,
    pub evictions: EvictionViews,
    /// For the pods that declare the readiness gate.
    pub conditions: WantedConditions,
    pub alarms: AlarmViews,
    pub origins: Origins,
    pub host_links: HostLinks,
    /// Why it is not known which pod holds which chip.
    pub no_attribution: Option<String>,
    /// Whether every chip that the primary driver counts is in `chips`.
    pub complete: bool,
    pub id_mappings: IdMappings,
    pub mode: Mode,
    pub leases: Leases,
    /// vNPUs that cannot be created or destroyed, and why.
    pub partition_problems: Vec<String>,
    /// Sorted by driver, resource and physical id.
    pub chips: Vec<ChipView>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DriverView {
    pub state: DriverState,
    pub version: Option<String>,
    /// Why faults are found by polling alone.
    pub no_events: Option<Error>,
    pub slow: bool,
    pub reopen_reason: Option<ReopenReason>,
    /// The node is paused and no reset is under way, so no probe may have the driver open.
    pub must_close: bool,
    /// A reset is under way, so the probe should not be replaced now.
    pub mid_reset: bool,
    /// The probe has been sent a reset, and has not answered yet.
    pub reset_in_flight: bool,
    /// The chips that a reset may have left off the bus, and that need a rescan.
    pub off_bus: Vec<Arc<Device>>,
    /// A new probe must report each chip's boot.
    pub checking_boot: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChipView {
    pub device: Arc<Device>,
    /// The id under which kubelet knows this chip now.
    pub kubelet_id: KubeletId,
    /// Worst first.
    pub reasons: Vec<Reason>,
    pub reported: ReportedHealth,
    /// Why the faults of its card's controller cannot be read.
    pub controller_silent: Option<String>,
    /// The newest of `holders`.
    pub holder: Option<ContainerRef>,
    /// Every container that has the chip or any part of it, oldest first.
    pub holders: Arc<[ContainerRef]>,
    pub partitions: Vec<PartitionView>,
    /// The leases with an item on this chip.
    pub leases: Vec<Arc<Lease>>,
    pub resets: ResetCounts,
    /// `None` if the chip has had no acceptance test, and gets none.
    pub tests: Option<TestHistory>,
    /// The faults since the agent started, in the order of [`Level::ALL`].
    pub faults: [u64; Level::COUNT],
    /// The faults that count towards a separation, the nearest first.
    pub counts: Vec<FaultCount>,
    /// When a withheld chip will be offered again, if that only takes time.
    pub release: Option<Moment>,
    /// Whether the node's annotation cordons it.
    pub annotated: bool,
}

/// A vNPU. It has the health of its chip.
#[derive(Clone, Debug, PartialEq)]
pub struct PartitionView {
    pub partition: Arc<Partition>,
    pub holders: Vec<ContainerRef>,
    /// The agent created it for a lease. Any other vNPU is static.
    pub made: bool,
}

/// A chip's reasons in one word, mildest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Verdict {
    #[default]
    Fit,
    /// The chip is offered, and its network is unhealthy.
    NetworkUnhealthy,
    /// The chip takes no new work, and running work may stay.
    Withheld,
    /// Running work must leave.
    Faulty,
}

impl Verdict {
    pub fn is_offered(self) -> bool {
        self < Self::Withheld
    }
}

/// The alarms of each source, worst first. A source that cannot be read has no entry.
pub type AlarmViews = BTreeMap<Source, Vec<AlarmView>>;

#[derive(Clone, Debug, PartialEq)]
pub struct AlarmView {
    pub alarm: Alarm,
    /// The level that is acted on.
    pub level: Level,
    /// The policy's level for its code, if there is one.
    pub listed: Option<Level>,
    pub may_evict: bool,
    pub since: Timestamp,
    pub end_condition: EndCondition,
}

impl AlarmView {
    /// `other_places` is the number of further places with the same code that the reason covers.
    pub fn reason(&self, source: Source, other_places: usize) -> Reason {
        let Alarm { code, place, meaning, .. } = &self.alarm;
        let meaning = match other_places {
            0 => format!("{meaning}, at {place}"),
            more => format!("{meaning}, at {place} and {more} more"),
        };
        let end_condition = match (source, self.end_condition) {
            (Source::Host, EndCondition::Clears) => {
                EndCondition::Described("ends when the BMC clears it")
            }
            (_, other) => other,
        };
        Reason {
            cause: Cause::NodeAlarm { source, code: code.clone(), level: self.level, meaning },
            impact: self.level.impact(),
            since: self.since,
            end_condition,
        }
    }
}

impl Snapshot {
    pub fn driver(&self, driver: BackendKind) -> DriverView {
        self.drivers.get(&driver).cloned().unwrap_or_default()
    }

    /// Whether the host has no device for any driver.
    pub fn idle(&self) -> bool {
        !self.drivers.is_empty() && self.primary.is_none()
    }

    /// Whether the host has drivers, and all of them are open.
    pub fn drivers_open(&self) -> bool {
        let is_settled =
            |driver: &DriverView| matches!(driver.state, DriverState::Open | DriverState::Absent);
        self.primary.is_some() && self.drivers.values().all(is_settled)
    }

    /// Whether the node is paused, and every probe and acceptance test has ended.
    pub fn closed_for_pause(&self) -> bool {
        let is_closed =
            |driver: &DriverView| matches!(driver.state, DriverState::Paused | DriverState::Absent);
        self.pause.is_some() && self.test.is_none() && self.drivers.values().all(is_closed)
    }

    /// `text`, after the driver's name unless it is the primary one.
    pub fn about(&self, driver: BackendKind, text: impl fmt::Display) -> String {
        if self.is_primary(driver) {
            text.to_string()
        } else {
            format!("{}: {text}", driver.name())
        }
    }

    pub fn is_primary(&self, driver: BackendKind) -> bool {
        self.primary.is_none_or(|primary| primary == driver)
    }

    pub fn chips_under(&self, driver: BackendKind) -> impl Iterator<Item = &ChipView> {
        self.chips.iter().filter(move |chip| chip.device.backend == driver)
    }

    pub fn chip(&self, id: &DeviceId) -> Option<&ChipView> {
        self.chips.iter().find(|chip| chip.device.id == *id)
    }

    /// The chips of a whole-chip resource, in any mode, split or not.
    pub fn chips_of<'a>(&'a self, resource: &'a str) -> impl Iterator<Item = &'a ChipView> {
        self.chips.iter().filter(move |chip| chip.device.resource == resource)
    }
}

impl ChipView {
    /// A chip with vNPUs cannot be given whole, or in shares.
    pub fn is_split(&self) -> bool {
        !self.partitions.is_empty()
    }

    pub fn partitions_of<'a>(
        &'a self,
        pod: &'a PodName,
    ) -> impl Iterator<Item = &'a PartitionView> {
        let is_of_pod = move |holder: &ContainerRef| holder.pod_name() == *pod;
        self.partitions.iter().filter(move |vnpu| vnpu.holders.iter().any(is_of_pod))
    }

    pub fn verdict(&self) -> Verdict {
        if self.must_leave() {
            Verdict::Faulty
        } else if !self.offered() {
            Verdict::Withheld
        } else if !self.network_healthy() {
            Verdict::NetworkUnhealthy
        } else {
            Verdict::Fit
        }
    }

    /// Whether the chip may take new work.
    pub fn offered(&self) -> bool {
        self.reasons.iter().all(|reason| reason.impact == Impact::Report)
    }

    /// Why the chip may not take new work, if so.
    pub fn unfit(&self) -> Option<String> {
        let reason = self.reasons.first().filter(|_| !self.offered())?;
        Some(format!("{} is unfit: {}", self.device.id, reason.cause))
    }

    /// This is judged apart, since a chip without its network can still run a single-node job.
    pub fn network_healthy(&self) -> bool {
        !self.reasons.iter().any(|reason| reason.cause.breaks_network())
    }

    /// Whether placement should prefer other chips.
    pub fn second_choice(&self) -> bool {
        !self.network_healthy()
            || self.reasons.iter().any(|reason| reason.cause.properties().placed_last)
    }

    /// Whether running work must leave.
    pub fn must_leave(&self) -> bool {
        self.reasons.iter().any(|reason| reason.impact == Impact::Evict)
    }
}
