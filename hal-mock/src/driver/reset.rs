//! Resets and booting. As on real hardware, nothing checks that the chips are idle.

use std::collections::BTreeSet;
use std::ffi::c_int;

use npu_hal::ascend::abi;

use super::table::Target;
use super::{Call, Reply, process_list};
use crate::spec::Family::{A3, A310p, A950};
use crate::state::Presence;

impl Call {
    pub fn boot_status(&mut self, target: Target) -> Reply<c_int> {
        const OS_UP: c_int = 3;
        let chip = self.chip_in_any_state(target)?.chip.physical;
        Ok(match self.state.presence(chip) {
            Presence::Up if self.state.boot_left(chip).is_zero() => abi::BOOT_READY,
            Presence::Up => OS_UP,
            _ => 0,
        })
    }

    pub fn out_of_band_state(&mut self, target: Target) -> Reply<c_int> {
        self.out_of_band_chips(target)?;
        Ok(1)
    }

    pub fn pre_reset(&mut self, target: Target) -> Reply {
        let chips = self.out_of_band_chips(target)?;
        process_list::open(self.driver.machine.spec().family)?;
        if chips.iter().any(|chip| self.state.chips.get(chip).is_some_and(|state| state.off_bus)) {
            return Err(abi::TIMED_OUT);
        }
        // A 950 that never came back from an in-band reset is offline already.
        let offline = |chip: &u32| {
            let now = self.state.chips.get(chip);
            now.is_some_and(|now| now.booting_until.is_some() && now.presence != Presence::Up)
        };
        if self.driver.machine.spec().family == A950 && chips.iter().all(offline) {
            return Err(abi::INNER_ERROR);
        }
        self.set_off_bus(&chips, true)
    }

    pub fn rescan(&mut self, target: Target) -> Reply {
        let chips = self.out_of_band_chips(target)?;
        self.set_off_bus(&chips, false)
    }

    /// Runs one reset step in the library below DCMI. It also works on a chip that was not up at
    /// init. Only the rescan step is simulated.
    pub fn reset_step(&mut self, logical: c_int, step: c_int) -> Reply {
        if step != abi::RESET_STEP_RESCAN {
            return Err(abi::NOT_SUPPORTED);
        }
        let logical = logical.try_into().map_err(|_| abi::INVALID_PARAMETER)?;
        let chip = self.table()?.chip(logical, &self.state)?.physical;
        self.round_trip(Some(chip))?;
        self.set_off_bus(&[chip.into()], false)
    }

    pub fn reset(&mut self, target: Target, channel: c_int) -> Reply {
        match channel {
            abi::CHANNEL_IN_BAND => self.reset_in_band(target),
            abi::CHANNEL_OUT_OF_BAND => {
                let chips = self.out_of_band_chips(target)?;
                self.driver.machine.reset(chips, true).map_err(|_| abi::RESET_FAILED)
            }
            _ => Err(abi::INVALID_PARAMETER),
        }
    }

    fn reset_in_band(&mut self, target: Target) -> Reply {
        let (chip, machine) = (self.chip_in_any_state(target)?.chip, &self.driver.machine);
        process_list::open(machine.spec().family)?;
        let reset = |chips| machine.reset(chips, false).map_err(|_| abi::RESET_FAILED);
        match (machine.spec().family, target) {
            (A310p, Target::Card(_, 1..)) => Err(abi::NOT_SUPPORTED),
            // The library takes the dies off the bus and rescans them itself, step by step.
            (A3, Target::Card(card, _)) => {
                let dies = self.dies_of_both_cards(card)?;
                self.set_off_bus(&dies, true)?;
                reset(dies.clone())?;
                self.apply_troubles_after_effect(chip.physical)?;
                self.set_off_bus(&dies, false)
            }
            _ if chip.reset_group.is_none() => reset(vec![chip.physical.into()]),
            _ => {
                let all = machine.spec().chips.iter();
                let group = all.filter(|other| other.reset_group == chip.reset_group);
                reset(group.map(|member| member.physical.into()).collect())
            }
        }
    }

    /// The chips that each step of an out-of-band reset affects. Fails on a board with no such
    /// reset.
    fn out_of_band_chips(&mut self, target: Target) -> Reply<Vec<u32>> {
        let resolved = self.chip_in_any_state(target)?;
        let accepted = match (resolved.spec.family, resolved.spec.mainboard_id) {
            (A3, Some(mainboard)) => [0x14, 0x18, 0x19, 0x1C, 0x1D].contains(&mainboard),
            (A950, Some(mainboard)) => mainboard < 0x40,
            _ => resolved.spec.has_plug_in_cards(),
        };
        match (resolved.spec.family, target) {
            _ if !accepted => Err(abi::NOT_SUPPORTED),
            (A3, Target::Card(card, _)) => self.dies_of_both_cards(card),
            _ => Ok(vec![resolved.chip.physical.into()]),
        }
    }

    /// The dies that the chip table lists for an A3's card and its paired card, even if the table
    /// is wrong.
    fn dies_of_both_cards(&self, card: c_int) -> Reply<Vec<u32>> {
        let (table, chips) = (self.table()?, &self.driver.machine.spec().chips);
        let named = chips.iter().find(|chip| chip.card.map(c_int::from) == Some(card));
        let group = named.and_then(|chip| chip.reset_group);
        let paired = chips.iter().filter(|chip| group.is_some() && chip.reset_group == group);
        let cards = paired.filter_map(|chip| chip.card.map(c_int::from)).chain([card]);
        let mut dies = BTreeSet::new();
        for card in cards {
            for logical in table.on_card(card).map_err(|_| abi::INNER_ERROR)? {
                dies.insert(table.chip(*logical, &self.state)?.physical.into());
            }
        }
        Ok(dies.into_iter().collect())
    }

    fn set_off_bus(&self, chips: &[u32], off_bus: bool) -> Reply {
        let changed = self.driver.machine.update(|state| {
            for (_, chip) in state.chips.iter_mut().filter(|(id, _)| chips.contains(id)) {
                // A rescan succeeds, and finds nothing, while a chip's link is not up.
                chip.off_bus = off_bus || chip.off_bus && chip.is_temporarily_not_ready();
            }
        });
        changed.map_err(|_| abi::INNER_ERROR)
    }
}
