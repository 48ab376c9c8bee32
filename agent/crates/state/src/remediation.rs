//! What the remediation crate stores. Its types of the same names say what each field means.

use npu_agent_model::Moment;
use npu_hal::{DeviceId, ResetChannel};
use serde::{Deserialize, Serialize};

use crate::values::Timestamp;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Budget {
    pub spent: Vec<Moment>,
    pub failures: u32,
    pub last_failure: Option<String>,
    pub not_before: Option<Moment>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holds: Option<Holds>,
}

/// The holds on a chip's group since its last successful reset.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holds {
    pub count: u32,
    /// When the last one ended or, while it lasts, when it will at the latest.
    pub ended: Moment,
    /// Why it ended.
    pub why: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub target: DeviceId,
    pub group: Vec<DeviceId>,
    pub since: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reset {
    #[serde(rename = "order")]
    pub command: ResetCommand,
    pub requested: bool,
    pub since: Timestamp,
    pub phase: Phase,
    pub phase_since: Moment,
    pub waiting_since: Moment,
    pub issued: Option<Moment>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResetCommand {
    pub target: DeviceId,
    pub group: Vec<DeviceId>,
    pub channel: ResetChannel,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    Draining {
        #[serde(rename = "doubt_since")]
        unknown_since: Option<Moment>,
    },
    Storing {
        revision: u64,
    },
    Resetting,
    Booting,
    Checking {
        booted_since: Option<Moment>,
    },
}
