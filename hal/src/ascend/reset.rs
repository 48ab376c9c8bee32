//! The calls that make up a reset.

use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::Duration;

use super::{Ascend, Chip, abi};
use crate::{Backend, Device, Error, ErrorKind, Health, ResetChannel, Slot};

/// How long the vendor's software waits between an out-of-band reset and the rescan.
const BEFORE_RESCAN: Duration = Duration::from_secs(3);

impl Ascend {
    pub(super) fn reset_group_of(&self, slot: Slot, channel: ResetChannel) -> Result<(), Error> {
        let chip = self.chip(slot)?;
        let unknown = || Error::new(ErrorKind::Unsupported, "reset", "the board is not known");
        let board = self.facts(chip).and_then(|facts| facts.classify(self.dcmi.generation).1);
        let (board, device) = board.zip(self.sketch(slot)).ok_or_else(unknown)?;
        if !device.reset.as_ref().ok_or_else(unknown)?.channels.contains(&channel) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "reset",
                "the board lacks that channel",
            ));
        }
        let group = self.whole_group(&device)?;
        for member in &group {
            self.confirm(member)?;
            member.resets.fetch_add(1, Ordering::Relaxed);
        }
        let addressed = match group.first() {
            Some(&first) if board.resets_by_first_chip() => first,
            _ => chip,
        };
        match channel {
            ResetChannel::InBand => self.dcmi.reset(addressed.at, abi::CHANNEL_IN_BAND),
            ResetChannel::OutOfBand => self.reset_out_of_band(addressed, &group),
        }
    }

    /// The chips in `target`'s reset group, or an error if one may be missing. The library resets a
    /// group even if its table lacks a member, and on an A3 it then resets a wrong die in that
    /// member's place.
    fn whole_group(&self, target: &Device) -> Result<Vec<&Chip>, Error> {
        let (mut group, mut unaccounted) = (Vec::new(), self.pending);
        for (slot, chip) in &self.chips {
            match self.sketch(*slot).and_then(|device| device.reset) {
                None => unaccounted += 1,
                plan if plan == target.reset => group.push(chip),
                Some(_) => {}
            }
        }
        if unaccounted > 0 && target.reset_group_size != Some(group.len()) {
            let detail = "a chip that is not listed may be in its group";
            return Err(Error::new(ErrorKind::Denied, "reset", detail));
        }
        Ok(group)
    }

    /// Each step covers the whole group. Only one pass is made, since frequent resets can lose chips.
    fn reset_out_of_band(&self, addressed: &Chip, group: &[&Chip]) -> Result<(), Error> {
        if !self.dcmi.out_of_band_usable(addressed.at)? {
            let detail = "the channel is not usable";
            return Err(Error::new(ErrorKind::Failed, "out-of-band reset", detail));
        }
        let all_down = || group.iter().all(|chip| self.full_health(chip) == Ok(Health::Gone));
        let detached = match self.dcmi.detach(addressed.at) {
            // The driver cannot detach chips that never came back from an in-band reset.
            Err(error) if error.kind == ErrorKind::Failed && all_down() => Ok(()),
            outcome => outcome,
        };
        let reset = detached.and_then(|()| self.dcmi.reset(addressed.at, abi::CHANNEL_OUT_OF_BAND));
        sleep(BEFORE_RESCAN);
        // Rescan even after a failure, or the chips would stay off the bus.
        let rescanned = self.dcmi.rescan(addressed.at);
        reset.and(rescanned)
    }

    pub(super) fn rescan_chip(&self, device: &Device) -> Result<(), Error> {
        if !super::family::can_be_left_off_bus(device) {
            return Ok(());
        }
        match self.chips.values().find(|chip| chip.physical.get() == Some(&device.physical)) {
            Some(chip) => self.identify(chip).and_then(|_| self.dcmi.rescan(chip.at)),
            None => self.dcmi.rescan_unlisted(self.dcmi.logical_id(device.physical)?),
        }
    }
}
