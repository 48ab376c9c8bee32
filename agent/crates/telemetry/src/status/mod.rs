//! The document behind `status --json`. Scripts read it: add fields, and change none.

mod host;
mod pcie;
mod sharing;
pub mod table;

use std::net::SocketAddr;
use std::time::Duration;

use npu_hal::{ErrorKind, Quantity};
use pcie::Pcie;
use serde::{Deserialize, Serialize};
use sharing::{Lease, Vnpu, mode_name};

use npu_agent_engine::clock::rfc3339;
use npu_agent_model::{self, ChipView, ContainerRef, Impact, Moment, EndCondition, format_duration};
use npu_agent_model::Fresh;
use npu_agent_engine::{NodeReader, events_off};

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub ready: bool,
    /// The host has no device to serve.
    #[serde(default)]
    pub idle: bool,
    /// What keeps the agent from being ready, or limits it.
    pub problems: Vec<String>,
    /// Limits of this hardware that nothing can mend.
    #[serde(default)]
    pub notes: Vec<String>,
    pub driver_version: Option<String>,
    pub http_address: SocketAddr,
    /// How chips are given out.
    #[serde(default)]
    pub mode: String,
    pub chips: Vec<Chip>,
    /// With `host-health`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<host::Host>,
}

#[derive(Serialize, Deserialize)]
pub struct Chip {
    pub id: String,
    pub resource: String,
    #[serde(default)]
    pub backend: String,
    pub pci_address: Option<String>,
    pub physical_id: u32,
    pub logical_id: Option<u32>,
    pub card_id: Option<u32>,
    pub model: String,
    pub board: Option<String>,
    pub numa_node: Option<u32>,
    pub wiring_group: Option<u32>,
    pub offered: bool,
    pub must_leave: bool,
    pub network_healthy: bool,
    /// Every container that has the chip or a part of it.
    pub pods: Vec<ContainerRef>,
    #[serde(default)]
    pub vnpus: Vec<Vnpu>,
    #[serde(default)]
    pub leases: Vec<Lease>,
    pub reasons: Vec<Reason>,
    pub readings: Readings,
}

#[derive(Serialize, Deserialize)]
pub struct Reason {
    pub kind: String,
    pub impact: Impact,
    pub code: Option<String>,
    pub level: Option<String>,
    pub meaning: String,
    /// RFC 3339.
    pub since: String,
    pub age_seconds: u64,
    pub way_out: String,
    /// Where a clock will end it.
    pub ends_in_seconds: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Readings {
    pub utilization_percent: Option<f64>,
    pub memory_used_mib: Option<f64>,
    pub memory_total_mib: Option<f64>,
    pub celsius: Option<f64>,
    pub watts: Option<f64>,
    pub pids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcie: Option<Pcie>,
}

impl Status {
    pub fn gather(reader: &NodeReader) -> Self {
        let (snapshot, readings, now) =
            (reader.current(), reader.readings.borrow(), reader.clock.now().at);
        let mut problems = reader.not_ready();
        let ready = problems.is_empty();
        let mut notes = Vec::new();
        for (driver, view) in &snapshot.drivers {
            let no_events = view.no_events.as_ref().filter(|it| it.kind == ErrorKind::Unsupported);
            notes.extend(no_events.map(|why| snapshot.about(*driver, events_off(why))));
            if let Some(trouble @ core::ReopenReason::Incomplete(_)) = &view.reopen_reason {
                let problem = snapshot.about(*driver, trouble);
                problems.extend((!problems.contains(&problem)).then_some(problem));
            }
        }
        if let Some(why) = snapshot.no_attribution.as_ref().filter(|_| !snapshot.chips.is_empty()) {
            problems.push(format!("pods are not shown: {why}"));
        }
        problems.extend(snapshot.partition_problems.iter().cloned());
        problems.extend(reader.notices.borrow().values().cloned());
        let chip = |chip: &ChipView| {
            Chip::new(chip, &readings.fresh(&chip.device.id, &reader.timing, now), now)
        };
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ready,
            idle: snapshot.idle(),
            problems,
            notes,
            driver_version: snapshot.driver_version.clone(),
            http_address: reader.http_address,
            mode: mode_name(snapshot.mode).to_owned(),
            chips: snapshot.chips.iter().map(chip).collect(),
            host: host::Host::new(&snapshot, now),
        }
    }
}

impl Chip {
    fn new(chip: &ChipView, fresh: &Fresh, now: Moment) -> Self {
        let device = &chip.device;
        let (memory_used_mib, memory_total_mib) = fresh.main_memory(device);
        Self {
            id: device.id.to_string(),
            resource: device.resource.clone(),
            backend: device.backend.name().to_owned(),
            pci_address: device.identity.pci_address.clone(),
            physical_id: device.physical.0,
            logical_id: device.logical.map(|id| id.0),
            card_id: device.card.map(|at| at.card.0),
            model: device.identity.name.clone(),
            board: device.identity.board.clone(),
            numa_node: device.numa_node,
            wiring_group: device.wiring.map(|wiring| wiring.group),
            offered: chip.offered(),
            must_leave: chip.must_leave(),
            network_healthy: chip.network_healthy(),
            pods: chip.holders.to_vec(),
            vnpus: chip.partitions.iter().map(|it| Vnpu::new(it, fresh)).collect(),
            leases: Lease::all_on(chip),
            reasons: chip.reasons.iter().map(|reason| Reason::new(reason, now)).collect(),
            readings: Readings {
                utilization_percent: fresh.get(Quantity::CorePercent),
                memory_used_mib,
                memory_total_mib,
                celsius: fresh.get(Quantity::Celsius),
                watts: fresh.get(Quantity::Watts),
                pcie: Pcie::of(fresh),
                pids: fresh.processes().map(|all| all.iter().map(|it| it.pid).collect()),
            },
        }
    }
}

impl Reason {
    fn new(reason: &core::Reason, now: Moment) -> Self {
        let (code, level) = reason.cause.coded().unzip();
        let from_now = |at: Moment| format_duration(at.since(now) + Duration::from_millis(999));
        Self {
            kind: reason.cause.kind().to_owned(),
            impact: reason.impact,
            code,
            level: level.map(|level| level.to_string()),
            meaning: reason.cause.to_string(),
            since: rfc3339(reason.since),
            age_seconds: now.since(reason.since.at).as_secs(),
            ends_in_seconds: reason.end_condition.deadline().map(|at| at.since(now).as_secs()),
            way_out: match reason.end_condition {
                EndCondition::Clears => "ends when the driver clears it".to_owned(),
                EndCondition::Answers => "ends when the chip answers and is well".to_owned(),
                EndCondition::Described(text) => text.to_owned(),
                EndCondition::Released(at) => {
                    format!("ends in {}, or with `npu-agent release`", from_now(at))
                }
                EndCondition::Settles(at) => format!("over; ends in {} if it stays so", from_now(at)),
            },
        }
    }
}
