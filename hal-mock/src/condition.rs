//! The part of a machine file that says what state a chip starts in.

use std::collections::BTreeMap;

use npu_hal::{FaultCode, Severity};
use serde::{Deserialize, Serialize};

use crate::defaults::is_default;
use crate::link_state::LinkDamage;
use crate::state::{Effect, Held, Throttling};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Condition {
    /// The chip's physical id. Without one, `calls` and `silent` apply to the whole driver.
    #[serde(skip_serializing_if = "is_default")]
    pub chip: Option<u8>,
    #[serde(skip_serializing_if = "is_default")]
    pub lost: bool,
    /// Every call to the chip hangs.
    #[serde(skip_serializing_if = "is_default")]
    pub silent: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub alarm: Option<Severity>,
    #[serde(skip_serializing_if = "is_default")]
    pub faults: Vec<FaultCode>,
    #[serde(skip_serializing_if = "is_default")]
    pub link_down: bool,
    /// Each process's memory in MB, by PID.
    #[serde(skip_serializing_if = "is_default")]
    pub processes: BTreeMap<i32, u64>,
    /// Each vNPU's template name, by vNPU number.
    #[serde(skip_serializing_if = "is_default")]
    pub vnpus: BTreeMap<u32, String>,
    /// How calls misbehave. A key matches every function whose name contains it.
    #[serde(skip_serializing_if = "is_default")]
    pub calls: BTreeMap<String, Outcome>,
    #[serde(skip_serializing_if = "is_default")]
    pub readings: Held,
    #[serde(skip_serializing_if = "is_default")]
    pub throttle: Option<Throttling>,
    #[serde(skip_serializing_if = "is_default")]
    pub links: LinkDamage,
    #[serde(skip_serializing_if = "is_default")]
    pub firmware: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a status such as -8005, or unsupported, hang or sentinel")]
pub enum Outcome {
    Status(i32),
    Named(Misbehaviour),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Misbehaviour {
    Unsupported,
    Hang,
    Sentinel,
}

impl Outcome {
    pub(crate) fn effect(self) -> Effect {
        match self {
            Self::Status(status) => Effect::Fail(status),
            Self::Named(Misbehaviour::Unsupported) => {
                Effect::Fail(npu_hal::ascend::abi::NOT_SUPPORTED)
            }
            Self::Named(Misbehaviour::Hang) => Effect::Hang,
            Self::Named(Misbehaviour::Sentinel) => Effect::Sentinel,
        }
    }
}
