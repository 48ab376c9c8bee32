//! Whether a cause that makes work leave is still being reported. A verdict outlasts its evidence:
//! it is stored, and it stays through a time-out and a recovery delay. An eviction needs the evidence.

use npu_agent_model::{
    Cause, Confirmation, FABRIC_CUT_OFF, FABRIC_PORT_DOWN, Moment, Rule, Source, Timing,
};

use crate::chip::ChipHealth;
use crate::node_alarms::NodeAlarms;

/// `slow` says whether the chip's driver counts as slow.
pub fn of(
    cause: &Cause,
    chip: &ChipHealth,
    alarms: &NodeAlarms,
    timing: &Timing,
    slow: bool,
    now: Moment,
) -> Confirmation {
    let mut max_age = if slow { timing.slow_timeout() } else { timing.answer_timeout };
    let latest = match cause {
        Cause::Escalation { rule: Rule::Adopted, .. } => Confirmation::Adopted,
        // The agent derives this code from the one that the driver reports.
        Cause::Fault { code: FABRIC_CUT_OFF, .. } if chip.faults.is_active(FABRIC_PORT_DOWN) => {
            chip.faults.confirmation(FABRIC_PORT_DOWN)
        }
        Cause::Fault { code, .. } | Cause::Escalation { code, .. } => {
            chip.faults.confirmation(*code)
        }
        Cause::Lost => chip.liveness.lost_confirmation(),
        Cause::NodeAlarm { source, code, .. } => {
            if *source == Source::Host {
                max_age += timing.intervals().bmc_read;
            }
            alarms.confirmation(*source, code)
        }
        _ => Confirmation::Stale,
    };
    match latest {
        Confirmation::At(at)
            if now.since(at) > max_age || chip.is_silent() || chip.is_missing() =>
        {
            Confirmation::Stale
        }
        other => other,
    }
}
