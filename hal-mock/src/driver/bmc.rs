//! Access to the machine's BMC, through an exported C function or directly from Rust.

use std::ffi::c_int;
use std::io::{self, Write};
use std::path::Path;

use npu_hal::bmc::Bmc;

use super::{attach, driver};
use crate::Machine;

/// `IPMI_MAX_MSG_LENGTH`.
const MAX_MESSAGE_BYTES: usize = 272;

fn answer(request: &[u8]) -> Option<Vec<u8>> {
    let driver = driver().ok()?;
    if let Some(mut trace) = driver.trace.as_ref() {
        let _ = trace.write_all(format!("ipmi {request:02x?}\n").as_bytes());
    }
    driver.state().ok()?.bmc.answer(request)
}

/// Called by a stand-in for the kernel's IPMI device. Returns the response's length, or -1 if there
/// is no response.
#[unsafe(no_mangle)]
unsafe extern "C" fn npu_mock_bmc(
    request: *const u8,
    length: usize,
    response: &mut [u8; MAX_MESSAGE_BYTES],
) -> c_int {
    // SAFETY: the caller promises `length` bytes.
    let request = unsafe { std::slice::from_raw_parts(request, length) };
    let written = answer(request).and_then(|bytes| (&mut response[..]).write(&bytes).ok());
    written.map_or(-1, |length| length as c_int)
}

/// Opens the BMC of the machine in `dir`, without a device.
pub fn open_bmc(dir: &Path) -> anyhow::Result<Bmc> {
    attach(Machine::open(dir)?)?;
    let exchange = |request: &[u8]| -> io::Result<_> {
        let Some(response) = answer(request) else {
            loop {
                std::thread::park();
            }
        };
        Ok(response)
    };
    Ok(Bmc::over(Box::new(exchange))?)
}
