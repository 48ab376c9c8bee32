//! Checks which chip an address refers to. The library's table keeps the logical ids from init, and
//! its calls use them without checking that they are still right.

use super::mutex::lock;
use super::{Ascend, Chip};
use crate::{Error, ErrorKind, LogicalId, PhysicalId, Slot};

impl Ascend {
    /// The chip's physical id. The first answer is kept, and a later one must be the same.
    pub(super) fn identify(&self, chip: &Chip) -> Result<PhysicalId, Error> {
        let reached = self.dcmi.physical_id(chip.at.logical)?;
        let own = *chip.physical.get_or_init(|| reached);
        if reached != own {
            return Err(misdirected(format!("that of chip {own} now reaches chip {reached}")));
        }
        Ok(own)
    }

    /// Checks that the address still refers to the same chip. Call it just before each call that
    /// changes a chip. The die id would be better proof, but reading it sends a message to the
    /// chip, and a chip that needs a reset may never answer.
    pub(super) fn confirm(&self, chip: &Chip) -> Result<(), Error> {
        let own = self.identify(chip)?;
        let described = lock(&chip.facts).as_ref().and_then(|facts| facts.pci_address());
        match described.zip(self.dcmi.pci_address(chip.at).ok()) {
            Some((described, reached)) if described != reached => {
                Err(misdirected(format!("that of chip {own} at {described} now reaches {reached}")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn slot_reached_by(&self, slot: Slot) -> Result<Slot, Error> {
        let reached = self.dcmi.physical_id(LogicalId(slot.0))?;
        let owner = self.chips.iter().find(|(_, chip)| chip.physical.get() == Some(&reached));
        let unidentified = self.chips.get(&slot).filter(|chip| chip.physical.get().is_none());
        match (owner, unidentified) {
            (Some((owner, _)), _) => Ok(*owner),
            (None, Some(chip)) => {
                chip.physical.get_or_init(|| reached);
                Ok(slot)
            }
            (None, None) => {
                Err(misdirected(format!("it reaches chip {reached}, which is not listed")))
            }
        }
    }
}

fn misdirected(detail: String) -> Error {
    Error::new(ErrorKind::Denied, "confirm the address", detail)
}
