//! The symbols of `liblingqu-dcmi.so`.

use std::ffi::{c_int, c_uint, c_void};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use npu_hal::ascend::abi::{self, Plain};
use npu_hal::ascend::switches::{MAX_FAULTS, SwitchFault, Switches};

use super::{Call, Reply, attach, driver, segfault};
use crate::Machine;
use crate::spec::Family;

const MAJOR: u8 = 2;
const RAISED: u8 = 1;

static INITIALISED: AtomicBool = AtomicBool::new(false);

fn status(name: &'static str, body: impl FnOnce(&Call) -> Reply) -> c_int {
    let call = || {
        let mut call = driver()?.enter(name)?;
        if call.driver.machine.spec().family != Family::A3 {
            return Err(abi::NOT_SUPPORTED);
        }
        if call.state.fabric.switches_crash {
            segfault();
        }
        call.round_trip(None)?;
        body(&call)
    };
    call().err().unwrap_or(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lq_dcmi_init() -> c_int {
    status("lq_dcmi_init", |_| {
        let already_initialised = INITIALISED.swap(true, Ordering::SeqCst);
        if already_initialised { Err(abi::OCCUPIED) } else { Ok(()) }
    })
}

/// The switches send no events here, so a caller has to poll. The arguments are not read.
#[unsafe(no_mangle)]
unsafe extern "C" fn lq_dcmi_subscribe_fault_event() -> c_int {
    status("lq_dcmi_subscribe_fault_event", |_| Err(abi::NOT_SUPPORTED))
}

/// Like the real function, this truncates a list that does not fit.
#[unsafe(no_mangle)]
unsafe extern "C" fn lq_dcmi_get_fault_info(
    room: c_uint,
    count: Option<&mut c_uint>,
    list: *mut SwitchFault,
) -> c_int {
    status("lq_dcmi_get_fault_info", |call| {
        if !INITIALISED.load(Ordering::SeqCst) {
            return Err(abi::INNER_ERROR);
        }
        let valid = !list.is_null() && (1..=MAX_FAULTS).contains(&(room as usize));
        let count = count.filter(|_| valid).ok_or(abi::INVALID_PARAMETER)?;
        *count = 0;
        for fault in call.state.fabric.switch_faults.iter().take(room as usize) {
            let fault = SwitchFault {
                alarm_id: fault.alarm_id,
                fault_id: fault.fault_id,
                peer_kind: fault.peer_kind,
                peer_id: fault.port.wrapping_add(100),
                switch: fault.switch,
                port: fault.port,
                severity: MAJOR,
                assertion: RAISED,
                raised_unix_ms: fault.raised_unix_ms,
                ..Plain::zeroed()
            };
            // SAFETY: the caller promises `room` entries.
            unsafe { list.add(*count as usize).write(fault) };
            *count += 1;
        }
        Ok(())
    })
}

/// Opens the switches of the machine in `dir`, without the loader.
pub fn open_switches(dir: &Path) -> anyhow::Result<Switches> {
    attach(Machine::open(dir)?)?;
    let find = |name: &str| match name {
        "lq_dcmi_init" => lq_dcmi_init as *const c_void,
        "lq_dcmi_get_fault_info" => lq_dcmi_get_fault_info as *const c_void,
        _ => std::ptr::null(),
    };
    // SAFETY: these are the functions that the shared library exports.
    Ok(unsafe { Switches::linked(&find) }?)
}
