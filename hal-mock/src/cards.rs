//! Moving and replacing chips, as a technician would while the host is off.

use anyhow::Result;

use crate::machine::Machine;

/// Replacement chips are numbered from here, above every physical id.
const FIRST_SPARE: u32 = 0x100;

impl Machine {
    /// Exchanges the chips in two slots. Each takes its die id and its faults along.
    pub fn swap(&self, one: u32, other: u32) -> Result<()> {
        self.check_chip(one)?;
        self.check_chip(other)?;
        self.update(|state| {
            let moved = [(other, one), (one, other)].map(|(from, to)| {
                let faults = state.chips.get(&from).map(|chip| chip.faults.clone());
                (to, state.die(from), faults.unwrap_or_default())
            });
            for (slot, die, faults) in moved {
                state.dies.insert(slot, die);
                state.chips.entry(slot).or_default().faults = faults;
            }
        })
    }

    /// Puts a new chip without faults in a slot, or with `original` the one that it first had.
    pub fn replace(&self, slot: u32, original: bool) -> Result<()> {
        self.check_chip(slot)?;
        self.update(|state| {
            state.spares_used += 1;
            let die = if original { slot } else { FIRST_SPARE + state.spares_used };
            state.dies.insert(slot, die);
            state.chips.entry(slot).or_default().faults.clear();
        })
    }
}
