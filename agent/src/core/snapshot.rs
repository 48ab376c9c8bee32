//! What the core has decided, for everyone else to read.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use npu_hal::{Device, DeviceId, Error, Partition, Severity};

use super::{
    BackendKind, Cause, Grants, Holder, Impact, Lease, Leases, Level, Mode, Moment, PodName,
    Reason, ResetCounts,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    /// Those that the settings ask for.
    pub drivers: BTreeMap<BackendKind, DriverView>,
    /// The first of them that the host has. Its chips are the ones that a bare number names.
    pub leading: Option<BackendKind>,
    /// The leading driver's.
    pub driver_version: Option<String>,
    /// The resources of remembered chips that are not in `chips` until they have had time to answer.
    pub awaited: BTreeSet<String>,
    pub alarms: super::AlarmViews,
    pub origins: super::Origins,
    pub host_links: super::HostLinks,
    /// Why it is not known which pod holds which chip.
    pub no_attribution: Option<String>,
    /// Whether every chip that the leading driver counts is in `chips`.
    pub complete: bool,
    pub grants: Grants,
    pub mode: Mode,
    pub leases: Leases,
    /// Partitions that cannot be made or destroyed, and why.
    pub partition_problems: Vec<String>,
    /// By driver, resource and physical id.
    pub chips: Vec<ChipView>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DriverView {
    pub state: DriverState,
    pub version: Option<String>,
    /// Why faults are found by polling alone.
    pub no_events: Option<Error>,
    pub slow: bool,
    /// What opening the driver afresh might cure.
    pub trouble: Option<Trouble>,
    /// The driver must not be opened afresh now, if that can be helped.
    pub mid_reset: bool,
    /// A reset has been ordered, and its outcome is still awaited.
    pub reset_in_flight: bool,
    /// The chips that a reset may have left off the bus, and that need a rescan.
    pub off_bus: Vec<Arc<Device>>,
    /// A new probe must report each chip's boot.
    pub checking_boot: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum DriverState {
    #[default]
    Opening,
    Open,
    Unavailable(String),
    /// The host has nothing for it to serve.
    Absent,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Trouble {
    Outdated(String),
    /// A reset may have changed the chips' ids.
    AfterReset,
    /// Not one chip answers.
    DriverSilent,
    /// Not one chip gives readings.
    NoReadings,
    /// This many cards or chips cannot be addressed or identified.
    Incomplete(usize),
    NoChips,
    /// Some chip is lost, missing, silent or without readings.
    ChipUnreachable,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChipView {
    pub device: Arc<Device>,
    /// The id under which kubelet knows this chip now.
    pub kubelet_id: DeviceId,
    /// Worst first.
    pub reasons: Vec<Reason>,
    pub answer: Answer,
    /// Why the faults of its card's controller are not seen.
    pub controller_silent: Option<String>,
    /// The newest of `holders`.
    pub holder: Option<Holder>,
    /// Every container that has the chip or any part of it, oldest first.
    pub holders: Arc<[Holder]>,
    pub partitions: Vec<PartitionView>,
    /// Those with a part on this chip.
    pub leases: Vec<Arc<Lease>>,
    pub resets: ResetCounts,
    /// Occurrences since the agent started, in the order of [`Level::NAMES`].
    pub faults: [u64; Level::NAMES.len()],
    /// When a withheld chip will be offered again, if time alone will do that.
    pub release: Option<Moment>,
    /// Whether the node's annotation cordons it.
    pub annotated: bool,
}

/// It has the health of its chip.
#[derive(Clone, Debug, PartialEq)]
pub struct PartitionView {
    pub partition: Arc<Partition>,
    pub holders: Vec<Holder>,
    /// By us, for a lease. Any other is static.
    pub made: bool,
}

/// The driver's own current word on a chip, before any grading.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Answer {
    #[default]
    Unknown,
    Well,
    Alarm(Severity),
}

impl Snapshot {
    pub fn driver(&self, driver: BackendKind) -> DriverView {
        self.drivers.get(&driver).cloned().unwrap_or_default()
    }

    /// Whether the host has nothing for any driver.
    pub fn idle(&self) -> bool {
        !self.drivers.is_empty() && self.leading.is_none()
    }

    /// Whether the host has drivers, and all of them are open.
    pub fn drivers_open(&self) -> bool {
        let mut states = self.drivers.values().map(|it| &it.state);
        self.leading.is_some()
            && states.all(|it| [DriverState::Open, DriverState::Absent].contains(it))
    }

    /// `text`, with the driver's name unless it is the leading one.
    pub fn about(&self, driver: BackendKind, text: impl fmt::Display) -> String {
        match self.leads(driver) {
            true => text.to_string(),
            false => format!("{}: {text}", driver.name()),
        }
    }

    pub fn leads(&self, driver: BackendKind) -> bool {
        self.leading.is_none_or(|leading| leading == driver)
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
    /// A chip with partitions cannot be given whole, or in shares.
    pub fn is_split(&self) -> bool {
        !self.partitions.is_empty()
    }

    pub fn partitions_of<'a>(
        &'a self,
        pod: &'a PodName,
    ) -> impl Iterator<Item = &'a PartitionView> {
        self.partitions.iter().filter(move |it| it.holders.iter().any(|it| it.pod_name() == *pod))
    }

    /// May new work land here?
    pub fn offered(&self) -> bool {
        self.reasons.iter().all(|reason| reason.impact == Impact::Report)
    }

    /// Why new work may not land here, if so.
    pub fn unfit(&self) -> Option<String> {
        let reason = self.reasons.first().filter(|_| !self.offered())?;
        Some(format!("{} is unfit: {}", self.device.id, reason.cause))
    }

    /// A verdict of its own: a chip without its network can still serve a job on one node.
    pub fn network_healthy(&self) -> bool {
        !self.reasons.iter().any(|reason| reason.cause.breaks_network())
    }

    /// Whether another chip would be the better choice.
    pub fn second_choice(&self) -> bool {
        let doubtful =
            |it: &Reason| matches!(it.cause, Cause::Processes { .. } | Cause::Address { .. });
        !self.network_healthy() || self.reasons.iter().any(doubtful)
    }

    /// Must running work leave?
    pub fn must_leave(&self) -> bool {
        self.reasons.iter().any(|reason| reason.impact == Impact::Evict)
    }
}

impl fmt::Display for Trouble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Outdated(change) => f.write_str(change),
            Self::AfterReset => f.write_str("chips were reset"),
            Self::DriverSilent => f.write_str("the whole driver gives no answer, for any chip"),
            Self::NoReadings => f.write_str("the driver gives no readings, for any chip"),
            Self::Incomplete(count) => {
                write!(f, "{count} of the driver's cards or chips cannot be identified")
            }
            Self::NoChips => f.write_str("the driver lists no chips"),
            Self::ChipUnreachable => f.write_str("a chip cannot be reached"),
        }
    }
}
