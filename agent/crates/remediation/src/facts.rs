//! What remediation is told about the node, and what follows from that for a reset group.

use std::collections::BTreeMap;
use std::sync::Arc;

use npu_agent_model::{
    Activity, ChipCondition, Obstacle, Permit, Recovery, ReportedHealth, StorageStatus,
};
use npu_hal::{Device, DeviceId};

pub(crate) const UNACCOUNTED: &str = "not every chip is accounted for";

pub struct NodeFacts {
    pub chips: BTreeMap<DeviceId, ChipFacts>,
    /// Whether some pod may be using a chip that cannot be named.
    pub unattributed_activity: Activity,
    pub storage: StorageStatus,
    pub paused: bool,
    pub recovery: Recovery,
    pub permit: Permit,
}

pub struct ChipFacts {
    pub device: Arc<Device>,
    pub condition: ChipCondition,
    pub activity: Activity,
    /// All that is behind `activity`. To save the cost, it is listed only when a reset is wanted.
    pub obstacles: Vec<Obstacle>,
    /// Why some pod on it would not be evicted for a reset.
    pub eviction_obstacle: Option<String>,
    /// Why it would stay out of service after a reset, so that no work should end for one.
    pub futile_reset: Option<&'static str>,
    pub driver_open: bool,
    /// Its driver counts cards or chips that the agent cannot identify.
    pub driver_incomplete: bool,
}

impl ChipFacts {
    pub fn answers(&self) -> bool {
        self.condition.reported != ReportedHealth::Unknown
    }

    fn group_number(&self) -> Option<u32> {
        self.device.reset.as_ref().map(|plan| plan.group)
    }

    pub(crate) fn missing_text(&self) -> String {
        format!("the driver does not list {}", self.device.id)
    }

    /// Its activity, as a sentence that names it.
    fn named_activity(&self) -> Activity {
        let id = &self.device.id;
        match &self.activity {
            Activity::Busy(why) => Activity::Busy(format!("{id} {why}")),
            _ if self.condition.missing => Activity::Unknown(self.missing_text()),
            Activity::Unknown(why) => Activity::Unknown(format!("{id} {why}")),
            Activity::Idle => Activity::Idle,
        }
    }
}

impl NodeFacts {
    pub(crate) fn members(&self, group: &[DeviceId]) -> impl Iterator<Item = &ChipFacts> {
        group.iter().filter_map(|id| self.chips.get(id))
    }

    fn same_driver(&self, chip: &ChipFacts) -> impl Iterator<Item = &ChipFacts> {
        self.chips.values().filter(|other| other.device.backend == chip.device.backend)
    }

    /// Whether every place in a chip's reset group is taken by a known chip.
    fn has_full_group(&self, chip: &ChipFacts) -> bool {
        let number = chip.group_number();
        let members = self.same_driver(chip).filter(|other| other.group_number() == number);
        number.is_some() && chip.device.reset_group_size == Some(members.count())
    }

    /// The chips that a reset of `target` may hit. A chip whose own group is unknown may be in any
    /// group of its driver that is not full.
    pub(crate) fn group_of(&self, target: &ChipFacts) -> Vec<DeviceId> {
        let has_room = !self.has_full_group(target);
        let hit = self.same_driver(target).filter(|chip| match chip.group_number() {
            None => has_room,
            known => known == target.group_number(),
        });
        hit.map(|chip| chip.device.id.clone()).collect()
    }

    /// Whether the group may have a chip that the agent does not know of.
    pub(crate) fn may_hide_a_chip(&self, group: &[DeviceId]) -> bool {
        self.members(group)
            .any(|chip| !chip.driver_open || (chip.driver_incomplete && !self.has_full_group(chip)))
    }

    pub(crate) fn group_activity(&self, group: &[DeviceId]) -> Activity {
        let mut activity = self.unattributed_activity.clone();
        if self.may_hide_a_chip(group) {
            activity = activity.max(Activity::Unknown(UNACCOUNTED.to_owned()));
        }
        self.members(group).map(ChipFacts::named_activity).fold(activity, Activity::max)
    }
}
