//! The library's table of chips, without the entries that are not usable chips.

use std::collections::BTreeSet;

use super::binding::{Address, Dcmi};
use crate::{Error, LogicalId};

pub struct Table {
    /// The usable chips. No two have the same logical id.
    pub addresses: Vec<Address>,
    /// The entries that stand for a card or chip that was not up.
    pub unusable: usize,
}

impl Table {
    pub fn read(dcmi: &Dcmi) -> Result<Self, Error> {
        let entries = dcmi.chips()?;
        let listed: Vec<Address> = entries.iter().flatten().copied().collect();
        let mut seen = BTreeSet::new();
        let mut addresses = listed.clone();
        addresses.retain(|at| !is_dead_die(dcmi, *at, &listed) && seen.insert(at.logical));
        Ok(Self { unusable: entries.len() - addresses.len(), addresses })
    }
}

/// In single-die mode an A3 lists a die that is not up with logical id 0, so every call on it goes
/// to another chip. The real owner of that id is the one whose card also has its sibling.
fn is_dead_die(dcmi: &Dcmi, entry: Address, listed: &[Address]) -> bool {
    const FIRST: LogicalId = LogicalId(0);
    let card = |at: &Address| at.card.map(|position| position.card);
    let on_its_card = |other: &&Address| card(other).is_some() && card(other) == card(&entry);
    let Some(neighbour) = listed.iter().filter(on_its_card).find(|other| other.logical != FIRST)
    else {
        return false;
    };
    let repeated = listed.iter().filter(|other| other.logical == FIRST).count() > 1;
    if entry.logical != FIRST || !repeated && dcmi.single_die() != Ok(true) {
        return false;
    }
    match (dcmi.physical_id(FIRST), dcmi.physical_id(neighbour.logical)) {
        (Ok(own), Ok(sibling)) => own.0 / 2 != sibling.0 / 2,
        _ => true,
    }
}
