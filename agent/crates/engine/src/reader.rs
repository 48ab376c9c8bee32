//! Read-only access to what the agent knows. Nothing here waits on the driver.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use npu_agent_model::{
    BackendKind, DRA_DRIVER, DriverState, Mode, Policy, Program, Rates, Readings, Recovery,
    ReopenReason, Snapshot, Timing, Transition,
};
use tokio::sync::{broadcast, watch};

use crate::activity::{Counters, Registration};
use crate::clock::Clock;
use crate::decision::Decision;
use crate::derived::DerivedMetrics;
use crate::problems::{ProblemKind, ProblemTexts};
use crate::shown::{RuntimeHolder, ShownSnapshot};

pub const IDLE: &str = "this host has no Ascend device and no driver to serve, and no match for a pci rule; idling until one appears";
const OPENING: &str = "the driver is being opened";

/// A borrow from one of the receivers blocks the engine's next update, so keep it short.
#[derive(Clone)]
pub struct NodeReader {
    pub snapshot: watch::Receiver<Arc<Snapshot>>,
    pub readings: watch::Receiver<Readings>,
    pub derived: watch::Receiver<DerivedMetrics>,
    pub policy: watch::Receiver<Arc<Policy>>,
    pub problems: watch::Receiver<ProblemTexts>,
    /// By resource.
    pub registrations: watch::Receiver<BTreeMap<String, Registration>>,
    /// The PID of each driver's serving probe.
    pub probe_pids: watch::Receiver<BTreeMap<BackendKind, Option<u32>>>,
    pub(crate) runtime_holders: watch::Receiver<Option<Vec<RuntimeHolder>>>,
    pub counters: Arc<Counters>,
    pub(crate) transitions: broadcast::Sender<Arc<[Transition]>>,
    pub(crate) decisions: broadcast::Sender<Arc<Decision>>,
    pub recovery: Recovery,
    pub program: Program,
    /// Whether chips are to be offered to a kubelet.
    pub registers: bool,
    pub http_address: SocketAddr,
    pub clock: Clock,
    /// When the agent started, since the Unix epoch.
    pub started: Duration,
    /// Its `rates` are those at the start. [`Self::current_timing`] has the present ones.
    pub timing: Timing,
    pub rates: watch::Receiver<Rates>,
}

impl NodeReader {
    pub fn current(&self) -> Arc<Snapshot> {
        self.snapshot.borrow().clone()
    }

    /// The snapshot for metrics and `status`. No decision may rest on it.
    pub fn shown(&self) -> ShownSnapshot {
        ShownSnapshot::new(self.current(), self.runtime_holders.borrow().as_deref(), self.program)
    }

    pub fn current_timing(&self) -> Timing {
        Timing { rates: *self.rates.borrow(), ..self.timing }
    }

    /// The snapshot without the devices that MindCluster and Volcano do not know.
    pub fn mindcluster(&self) -> Snapshot {
        npu_agent_mindcluster::view(&self.current())
    }

    /// The transitions from now on, in one batch for each decision. A receiver that lags must
    /// catch up from the snapshot.
    pub fn transitions(&self) -> broadcast::Receiver<Arc<[Transition]>> {
        self.transitions.subscribe()
    }

    /// Each decision from now on that changes anything. A receiver that lags misses the oldest.
    pub fn decisions(&self) -> broadcast::Receiver<Arc<Decision>> {
        self.decisions.subscribe()
    }

    pub fn has_problem(&self, kind: ProblemKind) -> bool {
        self.problems.borrow().kinds().contains(&kind)
    }

    /// Why the agent is not serving chips. An unhealthy chip is not such a reason, since the agent
    /// is doing its job by reporting it.
    pub fn not_ready(&self) -> Vec<String> {
        let snapshot = self.current();
        // A paused agent is doing what it was told, and must not hold up a rollout.
        if snapshot.pause.is_some() {
            return Vec::new();
        }
        let mut reasons = drivers_not_ready(&snapshot);
        if self.registers {
            reasons.extend(self.unregistered(&snapshot));
        }
        reasons
    }

    fn unregistered(&self, snapshot: &Snapshot) -> Vec<String> {
        let registrations = self.registrations.borrow();
        let claims = matches!(snapshot.mode, Mode::Claims { .. }) && !snapshot.chips.is_empty();
        let lack = if claims { "serves no claims" } else { "is not registered with kubelet" };
        let mut reasons = Vec::new();
        for resource in snapshot.resources().into_iter().chain(claims.then_some(DRA_DRIVER)) {
            let why = match registrations.get(resource) {
                Some(Registration::Registered) => continue,
                Some(Registration::Unregistered(why)) => why,
                None => "not tried yet",
            };
            reasons.push(format!("{resource} {lack}: {why}"));
        }
        reasons
    }
}

fn drivers_not_ready(snapshot: &Snapshot) -> Vec<String> {
    // The core has not published anything yet.
    if snapshot.drivers.is_empty() {
        return vec![OPENING.to_owned()];
    }
    let mut reasons = Vec::new();
    for (&driver, view) in &snapshot.drivers {
        let has_chips = snapshot.chips_under(driver).next().is_some();
        let why = match (&view.state, &view.reopen_reason) {
            (DriverState::Opening | DriverState::Paused, _) => OPENING.to_owned(),
            (DriverState::Unavailable(why), _) => why.clone(),
            (_, Some(reason @ (ReopenReason::DriverSilent | ReopenReason::NoReadings))) => {
                reason.to_string()
            }
            (_, Some(reason)) if !has_chips => reason.to_string(),
            (DriverState::Open | DriverState::Absent, _) => continue,
        };
        reasons.push(snapshot.about(driver, why));
    }
    reasons
}
