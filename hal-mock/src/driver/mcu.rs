//! The card's controller (MCU), which some calls go through. It can fail while its chip works.

use std::thread::sleep;
use std::time::Duration;

use npu_hal::ascend::abi::{self, Plain};

use super::queries::c_text;
use super::table::Target;
use super::{Call, Reply};
use crate::spec::Family;
use crate::state::{Effect, Trouble};

/// The name by which a trouble picks out requests to the MCU, and under which they are traced.
const REQUEST: &str = "mcu_request";
/// The library sleeps this long, in all, between its tries at an MCU that does not answer.
const TRIES: Duration = Duration::from_secs(2);

impl Call {
    /// On a 950, the health call and the code list each end with this.
    pub fn ask_mcu_of_950(&mut self, chip: u8) -> Reply {
        if self.driver.machine.spec().family != Family::A950 {
            return Ok(());
        }
        self.driver.trace(REQUEST);
        self.troubles_of(REQUEST, Some(chip))
    }

    /// A 950 needs its MCU neither at init nor for its label.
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
        let first_on_each_card = self.driver.machine.spec().chips.chunk_by(|a, b| a.card == b.card);
        let silent = first_on_each_card.filter(|card| self.has_silent_mcu(card[0].physical));
        silent.for_each(|_| sleep(TRIES));
    }

    pub fn label(&mut self, target: Target) -> Reply<abi::ElabelInfo> {
        let reached = self.chip(target)?;
        let card = reached.chip.card.unwrap_or(reached.chip.physical.into());
        let (product, serial_number) = match self.has_silent_mcu(reached.chip.physical) {
            true => ("NA", "NA".to_owned()),
            false => (reached.spec.description.as_str(), format!("MOCK{card:06}")),
        };
        Ok(abi::ElabelInfo {
            product_name: c_text(product),
            serial_number: c_text(&serial_number),
            ..Plain::zeroed()
        })
    }
}
