//! Finding and loading `libdcmi.so`.
#![allow(unsafe_code)]

use std::error::Error as _;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use super::binding::{Dcmi, Resolver};
use super::installation::{Installation, has_hardware, library_candidates};
use super::mutex::lock;
use super::{Ascend, OpenError};
use crate::Host;

/// The libraries that this process has initialised. The list is process-wide because a library's
/// own state is: a second init would rebuild that state while other threads are calling it.
static OPEN: Mutex<Vec<&str>> = Mutex::new(Vec::new());

/// Runs `open`, unless the library is open or another thread is opening it. A failure leaves no
/// handle through which to call the library, so it can be tried again.
pub(super) fn open_once<T, E>(
    library: &'static str,
    open: impl FnOnce() -> Result<T, E>,
) -> Option<Result<T, E>> {
    {
        let mut libraries = lock(&OPEN);
        if libraries.contains(&library) {
            return None;
        }
        libraries.push(library);
    }
    Some(open().inspect_err(|_| lock(&OPEN).retain(|name| *name != library)))
}

impl Ascend {
    /// Whether the host has an Ascend device or the driver's library. It loads and opens nothing.
    pub fn is_present(host: &Host) -> bool {
        library_candidates(host).iter().any(|path| path.exists()) || has_hardware(host)
    }

    /// Whether the host has an Ascend device, with or without a driver. It opens nothing.
    pub fn has_devices(host: &Host) -> bool {
        has_hardware(host)
    }

    /// Loads `library`, or else the first that loads from the usual paths, and initialises it.
    ///
    /// It succeeds at most once in a process, which needs [`library_folders`](super::library_folders)
    /// in `LD_LIBRARY_PATH`. In an unprivileged container this claims every chip that it can see.
    pub fn open(host: Host, library: Option<&Path>) -> Result<Self, OpenError> {
        let candidates =
            library.map_or_else(|| library_candidates(&host), |path| vec![path.into()]);
        let opened = open_once("libdcmi.so", || {
            let (path, library) = load(candidates)?;
            let find = |name: &str| address_of(&library, name);
            // SAFETY: this is DCMI, it is never unloaded, and nothing else has a handle to it.
            unsafe { Self::start(host, Some(path), &find) }
        });
        let refusal = "no path, because it is already open in this process";
        opened.unwrap_or_else(|| Err(OpenError::Load(vec![refusal.to_owned()])))
    }

    /// Opens an implementation of DCMI that is linked into this program.
    ///
    /// # Safety
    /// For each DCMI name, `find` must give null or a function with that name's signature. No
    /// other handle to that implementation may exist.
    #[doc(hidden)]
    pub unsafe fn linked(host: Host, find: Resolver) -> Result<Self, OpenError> {
        // SAFETY: the caller's promise.
        unsafe { Self::start(host, None, find) }
    }

    unsafe fn start(host: Host, path: Option<PathBuf>, find: Resolver) -> Result<Self, OpenError> {
        // Survey before init, so that a chip that comes up during init is later seen as a change.
        let installation = Installation::survey(&host, path.as_deref());
        // SAFETY: both callers promise what `init` asks.
        let dcmi = unsafe { Dcmi::init(find) }.map_err(|errors| OpenError::Init(errors.into()))?;
        Self::new(dcmi, host, path, installation)
    }
}

pub(super) fn address_of(library: &Library, name: &str) -> *const c_void {
    // SAFETY: the symbol is only taken as an address.
    let symbol = unsafe { library.get::<*const c_void>(name) };
    symbol.map_or(std::ptr::null(), |symbol| symbol.into_raw().cast_const())
}

/// The library starts threads that it never stops, so unloading it would crash the process.
pub(super) fn load(
    candidates: Vec<PathBuf>,
) -> Result<(PathBuf, ManuallyDrop<Library>), OpenError> {
    let mut failures = Vec::new();
    for path in candidates {
        // SAFETY: running the driver's constructors is what its users ask of us.
        match unsafe { Library::open(Some(&path), RTLD_LAZY | RTLD_GLOBAL) } {
            Ok(library) => return Ok((path, ManuallyDrop::new(library))),
            Err(error) => {
                let reason = error.source().map_or_else(|| error.to_string(), ToString::to_string);
                // The dynamic loader's error names the missing file, which may be a dependency.
                let prefix = format!("{}: ", path.display());
                failures.push(format!("{prefix}{}", reason.trim_start_matches(&prefix)));
            }
        }
    }
    Err(OpenError::Load(failures))
}
