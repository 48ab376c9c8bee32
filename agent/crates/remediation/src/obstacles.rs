//! Lists all that keeps a reset group from being idle.

use std::collections::BTreeSet;

use npu_agent_model::{Activity, Obstacle, ObstacleKind};
use npu_hal::DeviceId;

use crate::facts::{ChipFacts, NodeFacts, UNACCOUNTED};

/// Each as a sentence, in the order of their kinds. A pod is named once, with its first chip.
/// The list is empty exactly if [`NodeFacts::group_activity`] says that the group is idle.
pub fn of_group(facts: &NodeFacts, group: &[DeviceId]) -> Vec<Obstacle> {
    let mut all = Vec::new();
    match &facts.unattributed_activity {
        Activity::Busy(why) => all.push(Obstacle::new(ObstacleKind::UnnamedPod, why)),
        Activity::Unknown(why) => all.push(Obstacle::new(ObstacleKind::Lasting, why)),
        Activity::Idle => {}
    }
    if facts.may_hide_a_chip(group) {
        all.push(Obstacle::new(ObstacleKind::Lasting, UNACCOUNTED));
    }
    let mut named = BTreeSet::new();
    for chip in facts.members(group) {
        let id = &chip.device.id;
        if chip.condition.missing {
            all.push(Obstacle::new(ObstacleKind::Lasting, chip.missing_text()));
        }
        for Obstacle { kind, text } in of_chip(chip) {
            if kind != ObstacleKind::Pod || named.insert(text.clone()) {
                all.push(Obstacle::new(kind, format!("{id} {text}")));
            }
        }
    }
    all.sort_by_key(|obstacle| obstacle.kind);
    all
}

/// The chip's activity has the last word: any that its list does not explain counts as lasting.
fn of_chip(chip: &ChipFacts) -> Vec<Obstacle> {
    let (Activity::Busy(why) | Activity::Unknown(why)) = &chip.activity else { return Vec::new() };
    let mut listed = chip.obstacles.clone();
    if !listed.iter().any(|obstacle| obstacle.text == *why) {
        listed.push(Obstacle::new(ObstacleKind::Lasting, why));
    }
    listed
}
