//! The library's error log, the only place that says why a call failed.

use std::ffi::c_int;
use std::fs::OpenOptions;
use std::io::Write;

use npu_hal::ascend::abi;

/// Logs the cause and then the failed call, as the real library does. It logs only if a path is
/// configured, because the real library's `/var/log` is outside the simulated machine.
pub fn record(call: &str, status: c_int) {
    let Some(path) = std::env::var_os(abi::ERROR_LOG_VARIABLE) else { return };
    let thread = nix::unistd::gettid().as_raw();
    let prefix = format!("[2000/01/01 00:00:00][{thread:04}][root][127.0.0.1]");
    let lines = format!(
        "{prefix}[mock.c,lower_layer,1]:simulated failure below {call}\r\n\
         {prefix}[mock.c,{call},2]:failed with {status}\r\n"
    );
    if let Ok(mut log) = OpenOptions::new().create(true).append(true).open(path) {
        let _ = log.write_all(lines.as_bytes());
    }
}
