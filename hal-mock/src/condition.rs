//! The part of a machine file that says what state a chip starts in.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use npu_hal::{FaultCode, Severity};
use serde::{Deserialize, Serialize};

use crate::spec::Spec;
use crate::state::{Effect, Held, Presence, Process, State, Trouble};

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Condition {
    /// A physical id. Without one, `calls` is about the whole driver.
    #[serde(skip_serializing_if = "is_default")]
    pub chip: Option<u8>,
    #[serde(skip_serializing_if = "is_default")]
    pub lost: bool,
    /// Every call to it hangs.
    #[serde(skip_serializing_if = "is_default")]
    pub silent: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub alarm: Option<Severity>,
    #[serde(skip_serializing_if = "is_default")]
    pub faults: Vec<FaultCode>,
    #[serde(skip_serializing_if = "is_default")]
    pub link_down: bool,
    /// The memory of each, in MB, by PID.
    #[serde(skip_serializing_if = "is_default")]
    pub processes: BTreeMap<i32, u64>,
    /// The template of each, by number.
    #[serde(skip_serializing_if = "is_default")]
    pub vnpus: BTreeMap<u32, String>,
    /// By a part of the function's name.
    #[serde(skip_serializing_if = "is_default")]
    pub calls: BTreeMap<String, Outcome>,
    #[serde(skip_serializing_if = "is_default")]
    pub readings: Held,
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
    fn effect(self) -> Effect {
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

impl Condition {
    pub(crate) fn impose(&self, spec: &Spec, state: &mut State) -> Result<()> {
        let id = self.chip.map(u32::from);
        let calls = self.calls.iter().map(|(call, it)| (Some(call.clone()), it.effect()));
        let troubles = calls.chain(self.silent.then_some((None, Effect::Hang)));
        state.troubles.extend(troubles.map(|(call, effect)| Trouble { chip: id, call, effect }));
        let Some(id) = id else {
            let rest = Self { calls: BTreeMap::new(), silent: false, ..self.clone() };
            return is_default(&rest)
                .then_some(())
                .context("a condition with more than `calls` and `silent` needs a `chip`");
        };
        let chip = (state.chips.get_mut(&id))
            .with_context(|| format!("a condition names chip {id}, which is not in `chips`"))?;
        let severity = self.alarm.unwrap_or(Severity::Warning);
        for code in &self.faults {
            let narrow = u32::try_from(code.0).ok();
            chip.faults.insert(narrow.context("a driver's code has at most 8 digits")?, severity);
        }
        if self.alarm.is_some() && self.faults.is_empty() {
            // The driver pads its list with 0, so this is an alarm without a code.
            chip.faults.insert(0, severity);
        }
        for (number, template) in &self.vnpus {
            chip.split(spec, id, Some(*number), template)?;
        }
        if self.lost {
            chip.presence = Presence::NotReady;
        }
        let busy = self.readings.utilization.is_none_or(|percent| percent > 0.0);
        let process = |(&pid, &memory_mb)| Process { pid, memory_mb, busy };
        chip.processes.extend(self.processes.iter().map(process));
        (chip.link_down, chip.held) = (self.link_down, self.readings);
        Ok(())
    }
}
