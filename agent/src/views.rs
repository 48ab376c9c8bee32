//! What the agent's outputs read. None of it waits on the driver.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tokio::sync::{Notify, watch};
use tracing::{info, warn};

use crate::clock::Clock;
use crate::config::Program;
use crate::core::{BackendKind, DRA_DRIVER, DriverState, Mode, Policy, Snapshot, Timing, Trouble};
use crate::mindcluster;
use crate::readings::Readings;
use crate::tally::Tallies;

pub const IDLE: &str = "this host has no Ascend device and no driver to serve, and no match for a pci rule; idling until one appears";

/// For each resource: whether kubelet is watching its list, or else why not.
pub type Registrations = BTreeMap<String, Result<(), String>>;

/// Something that can limit the agent without stopping it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Policy,
    Store,
    LostState,
    Cdi,
    CordonAnnotation,
    JobFiles,
    MetricGroups,
    Takeover,
    /// The driver is not in the modes that the settings ask for.
    Modes,
    Switches,
    Bmc,
    HostLinks,
    Driver(BackendKind, DriverTopic),
    /// One of the things that the agent reads from the API server, or writes to it.
    Api(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DriverTopic {
    Slow,
    Events,
    Controllers,
    Rescan,
    Readings,
}

pub fn events_off(why: &npu_hal::Error) -> String {
    format!("fault events are off, so faults are found by polling alone: {why}")
}

#[derive(Default)]
pub struct Counters {
    pub probe_restarts: AtomicU64,
    /// Kubelet's Allocate calls, each counted before it is answered.
    pub allocations: AtomicU64,
    pub split_placements: AtomicU64,
    pub api_writes: AtomicU64,
    pub api_errors: AtomicU64,
}

/// The latest attempt to write the state file.
#[derive(Clone, Default)]
pub struct Written {
    pub revision: u64,
    pub error: Option<String>,
}

#[derive(Clone)]
pub struct Views {
    pub snapshot: watch::Receiver<Arc<Snapshot>>,
    pub readings: watch::Receiver<Readings>,
    pub tallies: watch::Receiver<Tallies>,
    pub registrations: watch::Sender<Registrations>,
    pub notices: watch::Sender<BTreeMap<Topic, String>>,
    pub policy: watch::Sender<Arc<Policy>>,
    pub written: watch::Sender<Written>,
    /// Told when kubelet's list of pods is worth asking for again.
    pub pods_changed: Arc<Notify>,
    pub counters: Arc<Counters>,
    /// The PID of each driver's serving probe.
    pub probes: watch::Sender<BTreeMap<BackendKind, Option<u32>>>,
    pub program: Program,
    /// Whether chips are to be offered to a kubelet.
    pub registers: bool,
    pub http_address: SocketAddr,
    pub clock: Clock,
    pub timing: Timing,
}

impl Views {
    pub fn current(&self) -> Arc<Snapshot> {
        self.snapshot.borrow().clone()
    }

    /// For whatever speaks to MindCluster or Volcano.
    pub fn mindcluster(&self) -> Snapshot {
        mindcluster::view(&self.current())
    }

    /// Records a problem or its end, and logs it if that is news.
    pub fn notice(&self, topic: Topic, problem: Option<String>) {
        self.notices.send_if_modified(|notices| {
            if notices.get(&topic) == problem.as_ref() {
                return false;
            }
            match problem {
                Some(why) => {
                    warn!(?topic, why, "problem");
                    notices.insert(topic, why)
                }
                None => {
                    info!(?topic, "problem over");
                    notices.remove(&topic)
                }
            };
            true
        });
    }

    /// Says whether that is news.
    pub fn note_registration(&self, name: &str, state: &Result<(), String>) -> bool {
        self.registrations.send_if_modified(|all| {
            all.insert(name.to_owned(), state.clone()).as_ref() != Some(state)
        })
    }

    pub fn all_well(&self, topic: Topic) -> bool {
        !self.notices.borrow().contains_key(&topic)
    }

    /// Why the agent is not serving chips. A sick chip is no such reason: reporting it is the job.
    pub fn not_ready(&self) -> Vec<String> {
        const OPENING: &str = "the driver is being opened";
        let snapshot = self.current();
        let unheard = snapshot.drivers.is_empty().then(|| OPENING.to_owned());
        let drivers = snapshot.drivers.iter().filter_map(|(&driver, view)| {
            let why = match (&view.state, &view.trouble) {
                (DriverState::Opening, _) => OPENING.to_owned(),
                (DriverState::Unavailable(why), _) => why.clone(),
                (_, Some(it @ (Trouble::DriverSilent | Trouble::NoReadings))) => it.to_string(),
                (_, Some(it)) if snapshot.chips_under(driver).next().is_none() => it.to_string(),
                (DriverState::Open | DriverState::Absent, _) => return None,
            };
            Some(snapshot.about(driver, why))
        });
        let registrations = self.registrations.borrow();
        let claims = matches!(snapshot.mode, Mode::Claims { .. }) && !snapshot.chips.is_empty();
        let offers = snapshot.resources().into_iter().chain(claims.then_some(DRA_DRIVER));
        let kubelet = offers.filter_map(|resource| {
            let why = registrations
                .get(resource)
                .map_or(Some("not tried yet"), |it| it.as_ref().err().map(String::as_str))?;
            let lack = if claims { "serves no claims" } else { "is not registered with kubelet" };
            Some(format!("{resource} {lack}: {why}"))
        });
        unheard.into_iter().chain(drivers).chain(kubelet.filter(|_| self.registers)).collect()
    }
}
