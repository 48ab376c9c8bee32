//! Resets and booting. As on real hardware, nothing checks that the chips are idle.

use std::ffi::c_int;

use npu_hal::ascend::abi;

use super::table::Target;
use super::{Call, Reply};
use crate::spec::Family::{A3, A310p, A910b, A950};
use crate::state::Presence;

impl Call {
    pub fn boot_status(&mut self, target: Target) -> Reply<c_int> {
        const OS_UP: c_int = 3;
        let chip = self.approach(target)?.chip.physical;
        Ok(match self.state.presence(chip) {
            Presence::Up if self.state.boot_left(chip).is_zero() => abi::BOOT_READY,
            Presence::Up => OS_UP,
            _ => 0,
        })
    }

    /// The steps around an out-of-band reset, which change nothing here.
    pub fn out_of_band_step(&mut self, target: Target) -> Reply {
        self.approach(target)?.only(&[A910b, A3, A950])
    }

    pub fn reset(&mut self, target: Target, channel: c_int) -> Reply {
        let reached = self.approach(target)?;
        let (machine, chip) = (&self.driver.machine, reached.chip);
        super::process_list::open(machine.spec().family)?;
        let chips = match channel {
            abi::CHANNEL_IN_BAND if machine.spec().family == A310p && reached.index_on_card > 0 => {
                return Err(abi::NOT_SUPPORTED);
            }
            abi::CHANNEL_IN_BAND if chip.reset_group.is_some() => {
                let group =
                    machine.spec().chips.iter().filter(|it| it.reset_group == chip.reset_group);
                group.map(|it| it.physical.into()).collect()
            }
            abi::CHANNEL_IN_BAND => vec![chip.physical.into()],
            abi::CHANNEL_OUT_OF_BAND => {
                reached.only(&[A910b, A3, A950]).map(|()| vec![chip.physical.into()])?
            }
            _ => return Err(abi::INVALID_PARAMETER),
        };
        machine.reset(chips, channel == abi::CHANNEL_OUT_OF_BAND).map_err(|_| abi::RESET_FAILED)
    }
}
