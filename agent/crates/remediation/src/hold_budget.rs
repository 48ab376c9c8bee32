//! How soon a group may be held again, after holds that led to no successful reset.

use std::time::Duration;

use npu_agent_model::{EndCondition, HOUR, Moment, Recovery};
use npu_agent_state::remediation as stored;

const HOLDS_TO_GIVE_UP: u32 = 3;
/// The pause after a first hold, in `reset-hold-timeout` periods. It doubles after a second.
const FIRST_PAUSE: u32 = 2;
/// A chip that is well loses its count this long after its last hold. If it lost it at once, a
/// fault that comes and goes could have healthy pods evicted each time.
const MEMORY: Duration = HOUR.saturating_mul(24);

/// `None` if there has been no hold since the last successful reset.
#[derive(Default)]
pub struct HoldBudget(Option<stored::Holds>);

impl HoldBudget {
    pub fn restore(stored: Option<stored::Holds>) -> Self {
        Self(stored)
    }

    pub fn save(&self) -> Option<stored::Holds> {
        self.0.clone()
    }

    /// A hold is counted as it begins, so that one which a reboot ends counts too.
    pub fn spend(&mut self, deadline: Moment) {
        let count = self.0.as_ref().map_or(0, |holds| holds.count).saturating_add(1);
        self.0 = Some(stored::Holds { count, ended: deadline, why: "it was cut short".to_owned() });
    }

    pub fn hold_ended(&mut self, why: &str, now: Moment) {
        if let Some(holds) = &mut self.0 {
            holds.ended = now;
            holds.why = why.to_owned();
        }
    }

    pub fn chip_is_well(&mut self, now: Moment) {
        self.0.take_if(|holds| now.since(holds.ended) >= MEMORY);
    }

    /// Why no hold may begin now, and what ends that.
    pub fn refusal(&self, recovery: &Recovery, now: Moment) -> Option<(String, EndCondition)> {
        let stored::Holds { count, ended, why } = self.0.as_ref()?;
        if *count >= HOLDS_TO_GIVE_UP {
            let way_out = "the chip is reset once its group is idle; `npu-agent release` lets the group be emptied again";
            let why = format!(
                "gave up after {count} attempts to empty the group, and the last ended because {why}"
            );
            return Some((why, EndCondition::Described(way_out)));
        }
        let until = *ended + recovery.reset_hold_timeout * (FIRST_PAUSE << count.saturating_sub(1));
        (now < until).then(|| {
            (
                format!("the last attempt to empty the group ended because {why}"),
                EndCondition::Released(until),
            )
        })
    }
}
