//! The card's controller (MCU), which some calls go through. It can fail while its chip works.

use std::thread::sleep;
use std::time::Duration;

use npu_hal::ascend::abi::{self, Plain};

use super::table::Target;
use super::text::c_text;
use super::{Call, Reply};
use crate::spec::Family;
use crate::state::{Effect, Trouble};

/// The pseudo function name of a request to the MCU, as troubles match it and the trace logs it.
const REQUEST: &str = "mcu_request";
/// The total time that the library sleeps between retries when an MCU does not answer.
const TOTAL_RETRY_DELAY: Duration = Duration::from_secs(2);

impl Call {
    /// On a 950, the health call and the fault code call each end with a request to the MCU.
    pub fn ask_mcu_of_950(&mut self, chip: u8) -> Reply {
        if self.driver.machine.spec().family != Family::A950 {
            return Ok(());
        }
        self.driver.trace(REQUEST);
        self.apply_troubles(REQUEST, Some(chip))
    }

    /// Always false for a 950, which does not ask its MCU at init or for its label.
    fn has_silent_mcu(&self, chip: u8) -> bool {
        let silences = |trouble: &Trouble| {
            trouble.call.is_some()
                && trouble.applies(REQUEST, Some(chip.into()))
                && matches!(trouble.effect, Effect::Hang | Effect::Fail(_))
        };
        self.driver.machine.spec().family != Family::A950
            && self.state.troubles.iter().any(silences)
    }

    pub fn wait_for_silent_mcus(&self) {
        for card in self.driver.machine.spec().chips.chunk_by(|left, right| left.card == right.card)
        {
            if self.has_silent_mcu(card[0].physical) {
                sleep(TOTAL_RETRY_DELAY);
            }
        }
    }

    pub fn label(&mut self, target: Target) -> Reply<abi::ElabelInfo> {
        let resolved = self.chip(target)?;
        // A card is numbered after the slot that it was first in, and a spare after its die.
        let first_slot =
            resolved.spec.chips.iter().find(|chip| resolved.die() == u32::from(chip.physical));
        let card = first_slot.map_or(900_000 + resolved.die(), |chip| {
            chip.card.map_or(chip.physical.into(), u32::from)
        });
        let (product, serial_number) = match self.has_silent_mcu(resolved.chip.physical) {
            true => ("NA", "NA".to_owned()),
            false => (resolved.spec.description.as_str(), format!("MOCK{card:06}")),
        };
        Ok(abi::ElabelInfo {
            product_name: c_text(product),
            serial_number: c_text(&serial_number),
            ..Plain::zeroed()
        })
    }
}
