//! The readings that show a chip wearing out or slowing down. They are taken on every host, so they
//! make as few calls as they can.

mod calls;
mod clock;
mod ecc_records;
mod link_health;
mod optional;

use std::sync::Mutex;

pub use optional::{Call, OptionalCalls};

use super::binding::{Address, Dcmi};
use super::family::{Board, Family};
use crate::{Group, Sample};

/// What earlier readings of one chip have shown.
#[derive(Default)]
pub struct Known {
    pub calls: OptionalCalls,
    clock: Mutex<clock::Clock>,
    ecc: Mutex<ecc_records::Records>,
}

/// Takes the readings of one chip.
pub struct Reader<'a> {
    pub dcmi: &'a Dcmi,
    pub at: Address,
    pub family: &'a Family,
    pub board: Option<&'a Board>,
    pub known: &'a Known,
}

impl Reader<'_> {
    /// Learns from one of the regular samples, and adds what follows from it.
    pub fn follow_up(&self, group: Group, sample: &mut Sample) {
        match group {
            Group::Utilization => self.remember_load(sample),
            Group::Sensors => self.add_clock(sample),
            Group::Ecc => self.remember_ecc_counts(sample),
            _ => {}
        }
    }

    pub fn firmware_version(&self) -> Option<String> {
        let read = || self.dcmi.firmware_version(self.at, self.family.firmware_component);
        // A description has no place for errors.
        self.known.calls.ask(Call::Firmware, &mut Sample::default(), read)
    }
}
