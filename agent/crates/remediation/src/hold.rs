//! A hold: a busy reset group takes no new work, so that it empties and can be reset.

use npu_agent_model::{Cause, EndCondition, Impact, Moment, Reason, Recovery, Timestamp};
use npu_agent_state::remediation as stored;
use npu_hal::DeviceId;

pub struct GroupHold {
    /// The chip that needs the reset.
    pub target: DeviceId,
    /// Every chip that the reset hits, the target included.
    pub group: Vec<DeviceId>,
    since: Timestamp,
    /// The first revision of the state that has the hold.
    pub revision: u64,
    /// Whether the group's pods are to be evicted now. It is decided again at each step.
    pub evicts: bool,
}

impl GroupHold {
    pub fn new(target: DeviceId, group: Vec<DeviceId>, revision: u64, now: Timestamp) -> Self {
        Self { target, group, since: now, revision, evicts: false }
    }

    pub fn restore(stored: &stored::Hold, now: Moment) -> Self {
        let stored::Hold { target, group, since } = stored.clone();
        let mut since = Timestamp::from(since);
        // A damaged file must not put the end out of reach.
        since.at = since.at.min(now);
        Self::new(target, group, 0, since)
    }

    pub fn save(&self) -> stored::Hold {
        let (target, group) = (self.target.clone(), self.group.clone());
        stored::Hold { target, group, since: self.since.into() }
    }

    /// When the agent gives up, if the group is still busy.
    pub fn deadline(&self, recovery: &Recovery) -> Moment {
        self.since.at + recovery.reset_hold_timeout
    }

    pub fn reason(&self, recovery: &Recovery) -> Reason {
        Reason {
            cause: Cause::Emptying { target: self.target.clone(), evicts: self.evicts },
            impact: Impact::Withhold,
            since: self.since,
            end_condition: EndCondition::GivesUp(self.deadline(recovery)),
        }
    }
}
