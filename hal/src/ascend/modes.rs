//! The modes that an operator can ask of the driver.

use super::{Ascend, lock};
use crate::{Backend, Error, ErrorKind, Health, Slot};

/// The cards that mixed insert knows, and the name that each gives its chips.
const PRODUCTS: [(&str, &str); 3] = [
    ("Atlas 300I Pro", "Ascend310P-IPro"),
    ("Atlas 300V", "Ascend310P-V"),
    ("Atlas 300V Pro", "Ascend310P-VPro"),
];

/// What [`Ascend::with`] takes. Only [`Backend::prepare`](crate::Backend::prepare) changes the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Name each 310P, and its resource, after its card's product.
    pub mixed_insert: bool,
    /// Let several containers open one chip. It is never switched off.
    pub shared: bool,
    /// Whether the dies of an A3 card may go to different containers. `None` leaves that as it is.
    pub single_die: Option<bool>,
}

pub fn product_kind(product: &str) -> Option<&'static str> {
    PRODUCTS.iter().find(|(name, _)| *name == product).map(|(_, kind)| *kind)
}

impl Ascend {
    /// Call this before any chip is described.
    pub fn with(self, options: Options) -> Self {
        Self { options, ..self }
    }

    pub(super) fn set_modes(&self, slot: Slot) -> Result<(), Error> {
        let chip = self.chip(slot)?;
        let family = self.facts(chip).map(|facts| facts.classify(self.dcmi.generation).0);
        let die_mode = self.options.single_die.filter(|_| family.is_some_and(|it| it.paired_dies));
        let dies = die_mode.map_or(Ok(()), |wanted| self.set_die_mode(wanted));
        if self.options.shared && self.dcmi.shared(chip.at) != Ok(true) {
            self.confirm(chip)?;
            self.dcmi.share(chip.at)?;
        }
        dies
    }

    /// The mode is the whole host's, so every chip must be idle.
    fn set_die_mode(&self, wanted: bool) -> Result<(), Error> {
        let _one_at_a_time = lock(&self.setting_die_mode);
        match self.dcmi.single_die() {
            Ok(now) if now == wanted => return Ok(()),
            // A driver without the call always keeps dies together.
            Err(error) if error.kind == ErrorKind::Unsupported && !wanted => return Ok(()),
            other => other?,
        };
        // A chip that is gone runs nothing, and would never say so.
        let present = self.chips.iter().filter(|(slot, _)| self.health(**slot) != Ok(Health::Gone));
        for (_, chip) in present {
            if let Some(process) = self.dcmi.processes(chip.at)?.first() {
                let detail =
                    format!("it changes once no chip is in use; PID {} has one", process.pid);
                return Err(Error::new(ErrorKind::Denied, "single-die mode", detail));
            }
        }
        self.dcmi.set_single_die(wanted)
    }
}
