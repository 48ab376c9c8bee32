//! The calls that make up a reset.

use std::thread::sleep;
use std::time::Duration;

use super::abi;
use super::binding::{Address, Dcmi};
use crate::{Error, ErrorKind};

/// What the vendor leaves between an out-of-band reset and the rescan.
const BEFORE_RESCAN: Duration = Duration::from_secs(3);

pub fn in_band(dcmi: &Dcmi, at: Address) -> Result<(), Error> {
    dcmi.reset(at, abi::CHANNEL_IN_BAND)
}

/// This channel reaches one chip at a time.
pub fn out_of_band(dcmi: &Dcmi, group: &[Address]) -> Result<(), Error> {
    for &at in group {
        if !dcmi.out_of_band_usable(at)? {
            return Err(Error::new(
                ErrorKind::Failed,
                "out-of-band reset",
                "the channel is not usable",
            ));
        }
    }
    for &at in group {
        dcmi.detach(at)?;
        let reset = dcmi.reset(at, abi::CHANNEL_OUT_OF_BAND);
        sleep(BEFORE_RESCAN);
        // Also after a failure, or the chip would stay off the bus.
        reset.and(dcmi.rescan(at))?;
    }
    Ok(())
}
