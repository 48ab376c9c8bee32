//! Reading a chip's health.

use std::sync::atomic::Ordering;

use super::{Ascend, Chip, abi, events};
use crate::{Error, ErrorKind, FaultCode, Health, Severity};

/// A list of codes is padded with 0.
fn fault_codes(raw: impl IntoIterator<Item = u32>) -> Vec<FaultCode> {
    raw.into_iter().filter(|code| *code != 0).map(|code| FaultCode(code.into())).collect()
}

/// When to read the list of fault codes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Codes {
    Always,
    OnlyWithAlarm,
}

impl Ascend {
    /// Reads the alarm level and the fault codes. On a 950, both calls also query the card's MCU,
    /// and fail if the MCU does.
    pub(super) fn full_health(&self, chip: &Chip) -> Result<Health, Error> {
        self.read_health(chip, Codes::Always)
    }

    pub(super) fn read_health(&self, chip: &Chip, codes: Codes) -> Result<Health, Error> {
        chip.health_unanswered.store(true, Ordering::Relaxed);
        let alarm = match self.dcmi.health(chip.at) {
            Ok(0) => None,
            Ok(level @ 1..=3) => Some(events::severity(level)),
            Ok(abi::HEALTH_ABSENT) => return Ok(Health::Gone),
            Ok(other) => {
                return Err(Error::new(
                    ErrorKind::Failed,
                    "health",
                    format!("{other} is no level"),
                ));
            }
            Err(error) if error.kind == ErrorKind::Gone => return Ok(Health::Gone),
            Err(error) => return Err(error),
        };
        chip.health_unanswered.store(false, Ordering::Relaxed);
        if alarm.is_none() && codes == Codes::OnlyWithAlarm {
            return Ok(Health::Present { alarm, codes: Ok(Vec::new()) });
        }
        Ok(Health::Present { alarm, codes: self.dcmi.fault_codes(chip.at).map(fault_codes) })
    }

    /// Reads a 950's health using only calls that do not query its MCU.
    pub(super) fn own_health(&self, chip: &Chip) -> Result<Health, Error> {
        // The full check is safe here: the health call reports a gone chip before it would query
        // the MCU.
        if self.dcmi.boot_status(chip.at) != Ok(abi::BOOT_READY) {
            return self.full_health(chip);
        }
        let active = match self.dcmi.current_events(chip.at) {
            Err(error) if error.kind == ErrorKind::Gone => return self.full_health(chip),
            active => active,
        };
        let severities = active.iter().flatten().map(|event| u32::from(event.fault.severity));
        let alarm = severities.max().filter(|worst| *worst > 0).map(events::severity);
        // The host answers the two calls above from its own records, so they do not show that the
        // chip responds. MCU requests go through the chip, so an unanswered health call could be
        // the fault of either. Reading the die id, which is a message to the chip, tells them
        // apart. Skip that on a critical alarm: a chip that has lost its heartbeat has a critical
        // fault, which is more informative than a failed call.
        if alarm != Some(Severity::Critical)
            && chip.health_unanswered.load(Ordering::Relaxed)
            && let Err(error) = self.dcmi.die_id(chip.at)
            && matches!(error.kind, ErrorKind::Failed | ErrorKind::Gone)
        {
            return Err(error);
        }
        let codes =
            active.map(|active| fault_codes(active.iter().map(|event| event.fault.event_id)));
        Ok(Health::Present { alarm, codes })
    }
}
