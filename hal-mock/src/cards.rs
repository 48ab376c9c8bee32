//! Moving and replacing chips, as a technician would while the host is off.

use std::mem::{swap, take};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::machine::Machine;
use crate::state::{ChipState, State};
use crate::wear::Wear;

/// Replacement chips are numbered from here, above every physical id.
pub(crate) const FIRST_SPARE: u32 = 0x100;

/// What a chip takes with it when it leaves its slot. Its serial number follows from its die id.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Belongings {
    wear: Wear,
    recorded_ecc: Option<[u32; 7]>,
    firmware: Option<String>,
}

impl Belongings {
    fn take_from(chip: &mut ChipState) -> Self {
        Self {
            wear: take(&mut chip.wear),
            recorded_ecc: chip.held.ecc.take(),
            firmware: chip.firmware.take(),
        }
    }
}

impl State {
    /// Puts the chip with this die into a slot, and returns what the slot's last chip takes along.
    fn fit(&mut self, slot: u32, die: u32, belongings: Belongings) -> Belongings {
        self.dies.insert(slot, die);
        let chip = self.chips.entry(slot).or_default();
        let removed = Belongings::take_from(chip);
        chip.wear = belongings.wear;
        chip.held.ecc = belongings.recorded_ecc;
        chip.firmware = belongings.firmware;
        removed
    }
}

impl Machine {
    /// Exchanges the chips in two slots. Each takes its faults along too.
    pub fn swap(&self, one: u32, other: u32) -> Result<()> {
        self.check_chip(one)?;
        self.check_chip(other)?;
        if one == other {
            return Ok(());
        }
        self.update(|state| {
            let dies = [state.die(one), state.die(other)];
            let chip = state.chips.entry(one).or_default();
            let (belongings, mut faults) = (Belongings::take_from(chip), take(&mut chip.faults));
            let displaced = state.fit(other, dies[0], belongings);
            swap(&mut faults, &mut state.chips.entry(other).or_default().faults);
            state.fit(one, dies[1], displaced);
            state.chips.entry(one).or_default().faults = faults;
        })
    }

    /// Puts a new chip without faults in a slot, or with `original` the one that it first had.
    pub fn replace(&self, slot: u32, original: bool) -> Result<()> {
        self.check_chip(slot)?;
        self.update(|state| {
            state.spares_used += 1;
            let die = if original { slot } else { FIRST_SPARE + state.spares_used };
            let removed = Belongings::take_from(state.chips.entry(slot).or_default());
            state.removed_chips.insert(state.die(slot), removed);
            let belongings = state.removed_chips.remove(&die).unwrap_or_default();
            state.fit(slot, die, belongings);
            state.chips.entry(slot).or_default().faults.clear();
        })
    }
}
