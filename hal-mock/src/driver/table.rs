//! The table of cards and chips. Init builds it, and nothing else refreshes it.
//!
//! The table holds logical ids. The kernel decides which chip a logical id refers to, and that can
//! change while a process runs.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fs::File;

use npu_hal::ascend::abi;

use super::caller::{Caller, Claim};
use super::reply::Reply;
use crate::machine::{CLAIMS, Machine};
use crate::spec::{Chip, Family, Spec};
use crate::state::{Presence, State};

/// What a server's card list has in place of a card that was not up.
const NOT_UP: c_int = -1;

#[derive(Clone, Copy)]
pub enum Target {
    Card(c_int, c_int),
    Logical(c_int),
}

pub struct Table {
    /// Every chip that the caller can see, up or not, by its logical id before any rotation.
    visible: Vec<(usize, Chip)>,
    /// The logical ids on each card that can be addressed, in ascending order.
    on_cards: BTreeMap<c_int, Vec<usize>>,
    pub cards: Vec<c_int>,
    /// The logical ids that were up, and -1 for each further chip that the machine file counts.
    pub ids: Vec<c_int>,
    _claims: File,
}

/// The chips that the kernel gives this caller a logical id for. An ordinary container claims them.
fn visible_chips(spec: &Spec, state: &State, claims: &File) -> Reply<Vec<(usize, Chip)>> {
    let caller = Caller::identify(state);
    let mut visible: Vec<(usize, Chip)> = Vec::new();
    for (index, chip) in spec.chips.iter().enumerate() {
        let now = state.chips.get(&chip.physical.into()).ok_or(abi::INNER_ERROR)?;
        let vnpu = now.vnpus.keys().copied().find(|number| caller.has_vnpu(*number));
        let has_node = vnpu.is_some() || caller.sees(spec.node_number(index));
        if !has_node || now.presence == Presence::Unlisted {
            continue;
        }
        match vnpu {
            Some(number) => caller.claim(claims, Claim::Vnpu(number))?,
            None if now.shared => {}
            None => caller.claim(claims, Claim::Chip(chip.physical))?,
        }
        // Logical ids are normally consecutive, skipping missing chips. On the host they stay fixed
        // for a 950, whose logical id names its device node, and wherever the machine file sets
        // one.
        let fixed = (chip.card.is_none() || chip.logical.is_some())
            && matches!(caller, Caller::Administrator);
        let next = visible.last().map_or(0, |(last, _)| last + 1);
        visible.push((if fixed { spec.logical(index) } else { next }, *chip));
    }
    visible.sort_by_key(|(logical, _)| *logical);
    Ok(visible)
}

impl Table {
    pub fn build(machine: &Machine, state: &State) -> Reply<Self> {
        let spec = machine.spec();
        let claims = File::open(machine.dir().join(CLAIMS)).map_err(|_| abi::INNER_ERROR)?;
        let mut table = Self {
            visible: visible_chips(spec, state, &claims)?,
            on_cards: BTreeMap::new(),
            cards: Vec::new(),
            ids: Vec::new(),
            _claims: claims,
        };
        let mut up: Vec<_> = table.kernel_ids(state).collect();
        up.retain(|(_, chip)| state.presence(chip.physical) == Presence::Up);
        up.sort_by_key(|(logical, _)| *logical);
        if up.is_empty() {
            return Err(abi::INNER_ERROR);
        }
        table.ids = up.iter().map(|(logical, _)| *logical as c_int).collect();
        let mut cards: Vec<_> = spec.chips.iter().filter_map(|chip| chip.card).collect();
        cards.dedup();
        for card in cards {
            let on_card = up.iter().filter(|(_, chip)| chip.card == Some(card));
            table.add_card(spec, state, card, on_card.map(|(logical, _)| *logical).collect());
        }
        for list in [&mut table.cards, &mut table.ids] {
            list.extend(std::iter::repeat_n(NOT_UP, spec.unlisted.into()));
        }
        table.cards.sort();
        Ok(table)
    }

    /// Adds a card whose chips with the logical ids in `up` are up. Families differ in how they
    /// list a card with a chip that is down.
    fn add_card(&mut self, spec: &Spec, state: &State, card: u16, mut up: Vec<usize>) {
        let on_card = |chip: &&Chip| chip.card == Some(card);
        let seen = self.visible.iter().map(|(_, chip)| chip).filter(on_card).count();
        let down = seen - up.len();
        if spec.family == Family::A3 && state.dies_independent && !up.is_empty() {
            // The dead die's entry is never filled in, so it keeps logical id 0.
            up.splice(0..0, std::iter::repeat_n(0, down));
        } else if down > 0 && !spec.has_plug_in_cards() {
            self.cards.push(NOT_UP);
            return;
        }
        if !up.is_empty() {
            self.cards.push(card.into());
            self.on_cards.insert(card.into(), up);
        }
    }

    /// Each visible chip with the logical id that it has now.
    fn kernel_ids(&self, state: &State) -> impl Iterator<Item = (usize, Chip)> {
        let ids = self.visible.iter().map(|(logical, _)| *logical).cycle();
        ids.skip(state.id_rotation).zip(self.visible.iter().map(|(_, chip)| *chip))
    }

    /// The chip that a logical id reaches now, whether or not it was up at init.
    pub fn chip(&self, logical: usize, state: &State) -> Reply<Chip> {
        let found = self.kernel_ids(state).find(|(id, _)| *id == logical);
        found.map(|(_, chip)| chip).ok_or(abi::INVALID_PARAMETER)
    }

    pub fn logical_of(&self, physical: u32, state: &State) -> Reply<usize> {
        let found = self.kernel_ids(state).find(|(_, chip)| u32::from(chip.physical) == physical);
        found.map(|(logical, _)| logical).ok_or(abi::INVALID_PARAMETER)
    }

    /// The logical ids of a card's chips.
    pub fn on_card(&self, card: c_int) -> Reply<&[usize]> {
        match self.on_cards.get(&card) {
            Some(ids) => Ok(ids),
            None if self.cards.contains(&card) => Ok(&[]),
            None => Err(abi::INVALID_PARAMETER),
        }
    }

    pub fn logical(&self, target: Target) -> Reply<usize> {
        let found = match target {
            Target::Card(card, chip) => {
                let ids = self.on_card(card)?;
                usize::try_from(chip).ok().and_then(|index| ids.get(index).copied())
            }
            Target::Logical(id) => id.try_into().ok().filter(|_| self.ids.contains(&id)),
        };
        found.ok_or(abi::INVALID_PARAMETER)
    }

    pub fn card_position(&self, logical: usize) -> Reply<(c_int, c_int)> {
        let found = self.on_cards.iter().find_map(|(card, ids)| {
            Some((*card, ids.iter().position(|id| *id == logical)? as c_int))
        });
        found.ok_or(abi::INVALID_PARAMETER)
    }
}
