//! Applies a machine file's conditions to the state of a new machine.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use npu_hal::Severity;

use crate::condition::Condition;
use crate::defaults::is_default;
use crate::spec::Spec;
use crate::state::{Effect, Presence, Process, State, Trouble};

impl Condition {
    pub(crate) fn apply(&self, spec: &Spec, state: &mut State) -> Result<()> {
        let id = self.chip.map(u32::from);
        for (call, outcome) in &self.calls {
            let call = Some(call.clone());
            state.troubles.push(Trouble { chip: id, call, effect: outcome.effect() });
        }
        if self.silent {
            state.troubles.push(Trouble { chip: id, call: None, effect: Effect::Hang });
        }
        let Some(id) = id else {
            let rest = Self { calls: BTreeMap::new(), silent: false, ..self.clone() };
            ensure!(
                is_default(&rest),
                "a condition with more than `calls` and `silent` needs a `chip`"
            );
            return Ok(());
        };
        let chip = (state.chips.get_mut(&id))
            .with_context(|| format!("a condition names chip {id}, which is not in `chips`"))?;
        let severity = self.alarm.unwrap_or(Severity::Warning);
        for code in &self.faults {
            let driver_code = u32::try_from(code.0).ok();
            chip.faults
                .insert(driver_code.context("a driver's code has at most 8 digits")?, severity);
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
        chip.link_down = self.link_down;
        chip.held = self.readings;
        chip.throttle = self.throttle.clone();
        chip.links.damage = self.links.clone();
        chip.firmware = self.firmware.clone();
        Ok(())
    }
}
