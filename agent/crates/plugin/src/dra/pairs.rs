//! The two dies of an A3 card. Unless single-die mode is on, a container needs both.

use npu_agent_model::{ChipView, LeaseItem, Snapshot};
use npu_hal::DeviceId;
use thiserror::Error;

#[derive(Debug, Error)]
#[error(
    "the claim has {die} without {twin}, the other die of its card, and single-die mode is off: \
     ask for two dies at a time with `matchAttribute: npu.huawei.com/module`, or give the agent \
     single-die=true"
)]
pub struct SplitPair {
    die: DeviceId,
    twin: DeviceId,
}

/// The other die that a container needs along with this one, if any.
pub fn twin<'a>(die: &ChipView, snapshot: &'a Snapshot) -> Option<&'a ChipView> {
    let group = die.device.wiring.filter(|_| die.device.modes.tied_to_group)?.group;
    snapshot.chips_under(die.device.backend).find(|other| {
        other.device.id != die.device.id
            && other.device.wiring.is_some_and(|wiring| wiring.group == group)
    })
}

pub fn check_pairs(items: &[LeaseItem], snapshot: &Snapshot) -> Result<(), SplitPair> {
    for die in items.iter().filter_map(|item| snapshot.chip(&item.chip)) {
        if let Some(twin) = twin(die, snapshot)
            && items.iter().all(|item| item.chip != twin.device.id)
        {
            return Err(SplitPair { die: die.device.id.clone(), twin: twin.device.id.clone() });
        }
    }
    Ok(())
}
