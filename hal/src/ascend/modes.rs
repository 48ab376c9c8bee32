//! The modes that an operator can ask of the driver.

use super::Ascend;
use super::mutex::lock;
use super::options::Options;
use crate::{Backend, Error, ErrorKind, Health, Slot};

impl Ascend {
    /// Call this before any chip is described.
    pub fn with(self, options: Options) -> Self {
        Self { options, ..self }
    }

    pub(super) fn set_modes(&self, slot: Slot) -> Result<(), Error> {
        let chip = self.chip(slot)?;
        let family = self.facts(chip).map(|facts| facts.classify(self.dcmi.generation).0);
        let die_mode =
            self.options.single_die.filter(|_| family.is_some_and(|family| family.paired_dies));
        let die_mode_result = match die_mode {
            Some(wanted) => self.set_die_mode(wanted),
            None => Ok(()),
        };
        if self.options.shared && self.dcmi.shared(chip.at) != Ok(true) {
            self.confirm(chip)?;
            self.dcmi.share(chip.at)?;
        }
        die_mode_result
    }

    /// Single-die mode applies to the whole host, so every chip must be idle to change it.
    fn set_die_mode(&self, wanted: bool) -> Result<(), Error> {
        let _one_at_a_time = lock(&self.setting_die_mode);
        match self.dcmi.single_die() {
            Ok(now) if now == wanted => return Ok(()),
            // A driver without the call always keeps dies together.
            Err(error) if error.kind == ErrorKind::Unsupported && !wanted => return Ok(()),
            other => other?,
        };
        // Skip chips that are gone: they run nothing, and cannot answer the process query.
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
