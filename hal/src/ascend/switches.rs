//! The switches in an A3 server, through `liblingqu-dcmi.so`. It does not need `libdcmi.so`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};
use std::mem::{offset_of, transmute};
use std::path::{Path, PathBuf};

use super::abi::Plain;
use super::functions::{Out, Resolver, read_list};
use super::installation::library_folders;
use super::loader::{address_of, load, open_once};
use crate::{Error, ErrorKind, Host};

pub const LIBRARY: &str = "liblingqu-dcmi.so";
pub const MAX_FAULTS: usize = 128;
/// The port number that marks a fault of a whole switch.
pub const NO_PORT: u16 = u16::MAX;
/// The fault id given to an alarm that has none.
pub const NO_FAULT_ID: u32 = u32::MAX;
const INIT: &str = "lq_dcmi_init";
const LIST: &str = "lq_dcmi_get_fault_info";
const RECOVERED: u8 = 0;

#[doc(alias = "LqDcmiEvent")]
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SwitchFault {
    pub alarm_id: c_uint,
    pub fault_id: c_uint,
    pub peer_kind: u16,
    pub peer_id: u16,
    pub switch: u16,
    pub port: u16,
    pub severity: u8,
    pub assertion: u8,
    pub reserved: [u8; 6],
    pub serials: [c_uint; 2],
    pub raised_unix_ms: u64,
    pub additional: [u8; 72],
}

// SAFETY: only integers.
unsafe impl Plain for SwitchFault {}

const _: () = assert!(size_of::<SwitchFault>() == 112);
const _: () = assert!(offset_of!(SwitchFault, raised_unix_ms) == 32);

type Init = unsafe extern "C" fn() -> c_int;
type List =
    unsafe extern "C" fn(c_uint, &mut Out<c_int>, &mut Out<[SwitchFault; MAX_FAULTS]>) -> c_int;

/// The initialised library. Like the driver's, it can hang or crash, and cannot be unloaded.
pub struct Switches(List);

fn check(call: &str, status: c_int) -> Result<(), Error> {
    let failed = || Error::new(ErrorKind::Failed, call, format!("failed ({status})"));
    (status == 0).then_some(()).ok_or_else(failed)
}

impl Switches {
    /// Finds the library next to an explicitly named `libdcmi.so`, or else in the driver's
    /// directories.
    pub fn locate(host: &Host, beside: Option<&Path>) -> Option<PathBuf> {
        let usual = library_folders(host).into_iter().map(|directory| directory.join(LIBRARY));
        beside
            .map(|path| path.with_file_name(LIBRARY))
            .into_iter()
            .chain(usual)
            .find(|path| path.exists())
    }

    /// It succeeds at most once in a process.
    pub fn open(library: PathBuf) -> Result<Self, Error> {
        let failed = |why: String| Error::new(ErrorKind::Failed, LIBRARY, why);
        let opened = open_once(LIBRARY, || {
            let (_, library) = load(vec![library]).map_err(|error| failed(error.to_string()))?;
            // SAFETY: this is the switches' library, it is never unloaded, and it has no other handle.
            unsafe { Self::linked(&|name| address_of(&library, name)) }
        });
        opened.unwrap_or_else(|| Err(failed("already open in this process".to_owned())))
    }

    /// # Safety
    /// For each name, `find` must give null or a function with that name's signature. No other
    /// handle to that implementation may exist.
    pub unsafe fn linked(find: Resolver) -> Result<Self, Error> {
        // SAFETY: the caller's promise, and null becomes `None`.
        let init: Option<Init> = unsafe { transmute(find(INIT)) };
        // SAFETY: likewise.
        let list: Option<List> = unsafe { transmute(find(LIST)) };
        let missing = |name| Error::new(ErrorKind::Unsupported, name, "not in this library");
        let (init, list) = (init.ok_or_else(|| missing(INIT))?, list.ok_or_else(|| missing(LIST))?);
        // SAFETY: it takes nothing.
        check(INIT, unsafe { init() }).map(|()| Self(list))
    }

    /// The active faults. The library keeps their table current itself, so this is cheap.
    pub fn faults(&self) -> Result<Vec<SwitchFault>, Error> {
        let mut faults = read_list(|list, count| {
            // SAFETY: the length is the list's, and the library keeps neither buffer.
            check(LIST, unsafe { (self.0)(MAX_FAULTS as c_uint, count, list) })
        })?;
        faults.retain(|fault| fault.assertion != RECOVERED);
        Ok(faults)
    }
}
