//! The table of cards and chips. Init builds it, and nothing else refreshes it.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fs::File;

use npu_hal::ascend::abi;

use super::Reply;
use super::caller::{Caller, Claim};
use crate::machine::{CLAIMS, Machine};
use crate::spec::Chip;
use crate::state::{Presence, State};

#[derive(Clone, Copy)]
pub enum Target {
    Card(c_int, c_int),
    Logical(c_int),
}

pub struct Table {
    /// By logical id.
    pub chips: BTreeMap<usize, Chip>,
    /// -1 for a card that was not up.
    pub cards: Vec<c_int>,
    /// The logical ids, and -1 for each further chip that the machine file counts.
    pub ids: Vec<c_int>,
    _claims: File,
}

impl Table {
    pub fn build(machine: &Machine, state: &State) -> Reply<Self> {
        let spec = machine.spec();
        let caller = Caller::identify(state);
        let claims = File::open(machine.dir().join(CLAIMS)).map_err(|_| abi::INNER_ERROR)?;
        let down = |chip: &Chip| {
            let together = |other: &&Chip| {
                other.physical == chip.physical || chip.card.is_some() && other.card == chip.card
            };
            spec.chips
                .iter()
                .filter(together)
                .any(|it| state.presence(it.physical) == Presence::Unlisted)
        };
        let (mut chips, mut cards) = (BTreeMap::new(), Vec::new());
        for (index, chip) in spec.chips.iter().enumerate() {
            let now = state.chips.get(&chip.physical.into()).ok_or(abi::INNER_ERROR)?;
            let vnpu = now.vnpus.keys().copied().find(|number| caller.has_vnpu(*number));
            if vnpu.is_none() && !caller.sees(spec.node_number(index)) {
                continue;
            }
            let up = !down(chip);
            if up {
                match vnpu {
                    Some(number) => caller.claim(&claims, Claim::Vnpu(number))?,
                    None if now.shared => {}
                    None => caller.claim(&claims, Claim::Chip(chip.physical))?,
                }
                // On the host, a 950's logical id names its device node, and so cannot close up.
                // Nor can one that the machine file gives.
                let fixed = (chip.card.is_none() || chip.logical.is_some())
                    && matches!(caller, Caller::Administrator);
                let next = chips.last_key_value().map_or(0, |(last, _)| last + 1);
                chips.insert(if fixed { spec.logical(index) } else { next }, *chip);
            }
            if let Some(card) = chip.card.filter(|card| !cards.contains(&(*card, up))) {
                cards.push((card, up));
            }
        }
        if chips.is_empty() && cards.is_empty() {
            return Err(abi::INNER_ERROR);
        }
        let unlisted = || std::iter::repeat_n(-1, spec.unlisted.into());
        let cards = cards.into_iter().map(|(card, up)| if up { card.into() } else { -1 });
        let cards = cards.chain(unlisted()).collect();
        let ids = chips.keys().map(|id| *id as c_int).chain(unlisted()).collect();
        Ok(Self { chips, cards, ids, _claims: claims })
    }

    /// The logical ids of a card's chips.
    pub fn on_card(&self, card: c_int) -> impl Iterator<Item = usize> {
        self.chips
            .iter()
            .filter(move |(_, it)| it.card.map(c_int::from) == Some(card))
            .map(|(id, _)| *id)
    }

    pub fn logical(&self, target: Target) -> Reply<usize> {
        let found = match target {
            Target::Card(card, chip) => {
                chip.try_into().ok().and_then(|n| self.on_card(card).nth(n))
            }
            Target::Logical(id) => id.try_into().ok().filter(|id| self.chips.contains_key(id)),
        };
        found.ok_or(abi::INVALID_PARAMETER)
    }

    pub fn logical_of(&self, physical: u32) -> Reply<usize> {
        let found = self.chips.iter().find(|(_, chip)| u32::from(chip.physical) == physical);
        found.map(|(logical, _)| *logical).ok_or(abi::INVALID_PARAMETER)
    }

    pub fn card_position(&self, logical: usize) -> Reply<(c_int, c_int)> {
        let card =
            self.chips.get(&logical).and_then(|chip| chip.card).ok_or(abi::INVALID_PARAMETER)?;
        let index = self.on_card(card.into()).take_while(|other| *other != logical).count();
        Ok((card.into(), index as c_int))
    }
}
