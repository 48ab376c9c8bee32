//! What the health crate stores. Its types of the same names say what each field means.

use std::collections::BTreeMap;

use npu_agent_model::Moment;
use npu_hal::{Assertion, DeviceId, FaultCode, Severity};
use serde::{Deserialize, Serialize};

use crate::values::{Impact, Level, Source, Timestamp};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LivenessState {
    pub lost: Option<Latch>,
    pub missing: Option<Latch>,
    pub silent: Option<Latch>,
    pub unexplained: Option<Latch>,
    /// Stored by remediation.
    pub unbooted: Option<Timestamp>,
    /// Stored by remediation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub off_bus: Option<Moment>,
    pub boot: Boot,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latch {
    pub since: Timestamp,
    pub impact: Impact,
    pub until: Option<Moment>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Boot {
    #[default]
    Over,
    Underway,
    Until(Moment),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Faults {
    pub known: BTreeMap<FaultCode, Fault>,
    pub last_poll: (Option<Severity>, Vec<FaultCode>),
    pub link_up: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub since: Timestamp,
    pub evidence: Evidence,
    pub driver_text: String,
    pub cleared: Option<Moment>,
    pub last_event: Option<Assertion>,
    pub just_raised: bool,
    pub occurrence: Occurrence,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Occurrence {
    pub began: Moment,
    #[serde(rename = "excused")]
    pub during_boot: bool,
    pub counted: bool,
    #[serde(rename = "charged")]
    pub recorded_as_harmful: bool,
    #[serde(rename = "echo")]
    pub side_effect: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Evidence {
    Event(Severity),
    SoleAlarm(Severity),
    SharedAlarm(Severity),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PortFaults {
    pub fabric_down: bool,
    pub network: Option<(FaultCode, Timestamp)>,
    pub failed_readings: u32,
    pub outage: Option<Outage>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outage {
    pub since: Timestamp,
    pub reported: Option<Moment>,
    pub cleared: Option<Moment>,
    pub everywhere: bool,
    pub was_everywhere: bool,
    pub evicts: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Escalations {
    pub counts: BTreeMap<FaultCode, Vec<Moment>>,
    pub frequent: BTreeMap<FaultCode, Raised>,
    pub lasting: BTreeMap<FaultCode, Raised>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Raised {
    pub since: Timestamp,
    pub quiet_since: Option<Moment>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<KeptRule>,
}

/// The rule that a separation is under.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeptRule {
    pub window_seconds: u64,
    pub times: usize,
    pub level: Level,
    pub release_seconds: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RepeatFaults {
    pub counts: BTreeMap<FaultCode, Vec<Moment>>,
    pub pending: Vec<PendingFault>,
    pub separated: BTreeMap<FaultCode, Separation>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PendingFault {
    pub code: FaultCode,
    pub at: Timestamp,
    #[serde(rename = "fellows")]
    pub pod_peers: Vec<DeviceId>,
    #[serde(rename = "excused")]
    pub caused_by_job: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Separation {
    pub since: Timestamp,
    pub last_reached: Moment,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<KeptRule>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cordon {
    pub since: Timestamp,
    pub note: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterOverrides {
    pub cordon: Option<Timestamp>,
    pub adopted: BTreeMap<FaultCode, (Level, Timestamp)>,
    /// For each adopted separation whose end is settled, the seconds from its start to its release,
    /// or `None` if only an operator lifts it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub releases: BTreeMap<FaultCode, Option<u64>>,
    /// For the chip and for its network. Stored by remediation.
    pub awaiting: [Option<Timestamp>; 2],
}

pub type NodeAlarms = BTreeMap<Source, Vec<KnownAlarm>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownAlarm {
    pub alarm: Alarm,
    pub since: Timestamp,
    pub cleared: Option<Moment>,
    #[serde(rename = "excused")]
    pub during_reset: bool,
    #[serde(rename = "doubted", default)]
    pub during_boot: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alarm {
    pub code: String,
    pub place: String,
    pub meaning: String,
    pub level: Level,
    pub record: serde_json::Value,
}
