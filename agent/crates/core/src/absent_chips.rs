//! The records of chips that have left their slots, kept by die id for when they return.

use npu_agent_state::{AbsentChip, Record};
use npu_hal::DeviceId;

/// Four times the chips of the largest server.
pub const MAX_ABSENT_CHIPS: usize = 64;

/// In the order in which they left.
pub struct AbsentChips(pub Vec<AbsentChip>);

impl AbsentChips {
    /// Adds the chip's own part of `record` to what is known of it. Past the limit, the chip that
    /// left first is forgotten, and a separated one only if all are.
    pub fn add(&mut self, die_id: &str, slot: DeviceId, record: Record) {
        let mut kept = self.take(die_id).map(|known| known.record).unwrap_or_default();
        kept.inherit(record);
        self.0.push(AbsentChip { die_id: die_id.to_owned(), slot, record: kept });
        if self.0.len() > MAX_ABSENT_CHIPS {
            let not_separated = self.0.iter().position(|chip| !chip.record.is_separated());
            self.0.remove(not_separated.unwrap_or(0));
        }
    }

    pub fn take(&mut self, die_id: &str) -> Option<AbsentChip> {
        let index = self.0.iter().position(|chip| chip.die_id == die_id)?;
        Some(self.0.remove(index))
    }
}
