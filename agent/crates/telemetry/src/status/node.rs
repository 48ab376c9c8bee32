//! The top of the status document.

use std::net::SocketAddr;

use npu_agent_engine::{NodeReader, ShownSnapshot, events_off};
use npu_agent_model::{Mode, PodName, ReopenReason, Situation, Snapshot, pods};
use npu_hal::ErrorKind;
use serde::{Deserialize, Serialize};

use super::chip::Chip;
use super::containers::ContainerRecovery;
use super::eviction::Eviction;
use super::host::Host;

/// The top level of the document.
#[derive(Serialize, Deserialize)]
pub struct Status {
    /// The agent's version.
    pub version: String,
    /// Whether the agent is [ready](metrics.md#endpoints). If it is not, `problems` says why.
    pub ready: bool,
    /// Whether the host has [no device to serve](settings.md#hosts-without-chips).
    #[serde(default)]
    pub idle: bool,
    /// Whether the node is [paused for maintenance](../maintenance.md).
    #[serde(default)]
    pub paused: bool,
    /// Whether the node is paused and the agent has closed the driver.
    #[serde(default)]
    pub driver_closed: bool,
    /// What keeps the agent from being ready, or limits it, in words.
    pub problems: Vec<String>,
    /// Limits of this hardware that an operator cannot fix, in words.
    #[serde(default)]
    pub notes: Vec<String>,
    /// The version of the driver.
    pub driver_version: Option<String>,
    /// The address and port on which the agent serves its metrics.
    pub http_address: SocketAddr,
    /// How chips are given out: `chips` (whole), [`shares`, `soft-shares`, `npu-core`](sharing.md),
    /// [`dra`](dra.md), or `none` if the agent serves no kubelet.
    #[serde(default)]
    pub mode: String,
    /// Every chip that the agent knows, offered or not.
    pub chips: Vec<Chip>,
    /// Pending [evictions](eviction.md), and then recent ones, newest first. Absent if there are
    /// none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub evictions: Vec<Eviction>,
    /// What the BMC reports. Present only with [`host-health`](host-health.md).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<Host>,
    /// Present only while [`container-recovery`](container-recovery.md) is in use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container_recovery: Option<ContainerRecovery>,
}

impl Status {
    pub fn gather(reader: &NodeReader) -> Self {
        let ShownSnapshot { snapshot, runtime_answers, .. } = reader.shown();
        let readings = reader.readings.borrow();
        let now = reader.clock.now().at;

        let mut problems = reader.not_ready();
        let ready = problems.is_empty();
        add_snapshot_problems(&mut problems, &snapshot, runtime_answers);
        problems.extend(reader.problems.borrow().lines());

        let chips = snapshot.chips.iter().map(|chip| {
            let fresh = readings.fresh(&chip.device.id, &reader.current_timing(), now);
            let situation =
                Situation::of(chip, &snapshot.evictions, &reader.policy.borrow(), &reader.recovery);
            Chip::new(chip, &fresh, situation, now)
        });
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ready,
            idle: snapshot.idle(),
            paused: snapshot.pause.is_some(),
            driver_closed: snapshot.closed_for_pause(),
            problems,
            notes: notes(&snapshot),
            driver_version: snapshot.driver_version.clone(),
            http_address: reader.http_address,
            mode: mode_name(snapshot.mode).to_owned(),
            chips: chips.collect(),
            evictions: Eviction::all(&snapshot.evictions, reader.recovery.evict_pods, now),
            host: Host::new(&snapshot, now),
            container_recovery: snapshot.containers.as_ref().map(ContainerRecovery::new),
        }
    }

    /// The pods that must leave a chip, and that the agent will not evict.
    pub(crate) fn pods_to_move(&self, chip: &Chip) -> Vec<PodName> {
        let mut stranded = pods(&chip.pods);
        stranded.retain(|pod| {
            let eviction = self.evictions.iter().find(|eviction| eviction.is_of(pod));
            chip.must_leave && !eviction.is_some_and(|eviction| eviction.automatic)
        });
        stranded
    }
}

fn add_snapshot_problems(problems: &mut Vec<String>, snapshot: &Snapshot, runtime_answers: bool) {
    for (&driver, view) in &snapshot.drivers {
        if let Some(reason @ ReopenReason::Incomplete(_)) = &view.reopen_reason {
            // If the driver lists no chip at all, this is already a reason for not being ready.
            let problem = snapshot.about(driver, reason);
            if !problems.contains(&problem) {
                problems.push(problem);
            }
        }
    }
    if let Some(why) = &snapshot.no_attribution
        && !snapshot.chips.is_empty()
    {
        let effect = if runtime_answers {
            "pods are known only from the container runtime, so no chip counts as idle"
        } else {
            "pods are not shown"
        };
        problems.push(format!("{effect}: {why}"));
    }
    problems.extend(snapshot.partition_problems.iter().cloned());
}

fn notes(snapshot: &Snapshot) -> Vec<String> {
    let mut notes = Vec::new();
    for (&driver, view) in &snapshot.drivers {
        if let Some(error) = &view.no_events
            && error.kind == ErrorKind::Unsupported
        {
            notes.push(snapshot.about(driver, events_off(error)));
        }
    }
    notes
}

fn mode_name(mode: Mode) -> &'static str {
    match mode {
        Mode::Chips => "chips",
        Mode::Shares(_) => "shares",
        Mode::SoftShares => "soft-shares",
        Mode::Cores => "npu-core",
        Mode::Claims { .. } => "dra",
        Mode::Observed => "none",
    }
}
