//! The C face. DCMI has no handles, so what a process knows of its machine is one static.
#![allow(unsafe_code)]

pub mod bmc;
mod caller;
mod endpoints;
mod error_log;
mod events;
mod exports;
mod links;
mod mcu;
mod process_list;
mod queries;
mod reset;
mod sharing;
pub mod switches;
mod table;

use std::ffi::{CStr, OsStr, c_int};
use std::fs::{self, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, anyhow};
pub use exports::symbol;
use nix::libc;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{self, SigHandler, Signal};
use npu_hal::ascend::abi;
use table::Table;

use crate::host::BESIDE_LIBRARY;
use crate::machine::{EVENTS, Machine, STATE};
use crate::state::{Effect, State};

/// The error is DCMI's status.
type Reply<T = ()> = Result<T, c_int>;

const HANG_RECHECK: Duration = Duration::from_millis(20);

static DRIVER: OnceLock<Driver> = OnceLock::new();

struct Driver {
    machine: Machine,
    state_path: PathBuf,
    /// The open file pins its inode, so another inode at the path always means a newer state.
    cached: Mutex<Option<(File, u64, Arc<State>)>>,
    crashes_before: u64,
    table: Mutex<Option<Arc<Table>>>,
    subscribed: AtomicBool,
    /// The calls that are making or destroying a vNPU now.
    vnpu_changes: AtomicUsize,
    trace: Option<File>,
}

/// Binds this process to a machine, in place of the search that the shared library makes.
pub fn attach(machine: Machine) -> Result<()> {
    DRIVER.set(Driver::new(machine)?).map_err(|_| anyhow!("this process already has a machine"))
}

fn driver() -> Reply<&'static Driver> {
    if let Some(driver) = DRIVER.get() {
        return Ok(driver);
    }
    let dir = std::env::var_os("NPU_MOCK_DIR").map(PathBuf::from).or_else(beside_library);
    let opened = Machine::open(&dir.ok_or(abi::INNER_ERROR)?).and_then(Driver::new);
    let opened = opened.map_err(|error| {
        // The real library prints to standard output too.
        let _ = writeln!(std::io::stdout(), "mock libdcmi: {error:#}");
        abi::INNER_ERROR
    })?;
    Ok(DRIVER.get_or_init(|| opened))
}

fn beside_library() -> Option<PathBuf> {
    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: on success `dladdr` fills `info` with a name that lives as long as this library.
    let file = unsafe {
        if libc::dladdr(beside_library as *const _, info.as_mut_ptr()) == 0 {
            return None;
        }
        CStr::from_ptr(info.assume_init().dli_fname)
    };
    Some(Path::new(OsStr::from_bytes(file.to_bytes())).with_file_name(BESIDE_LIBRARY))
}

fn segfault() {
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    // SAFETY: the default action involves no handler.
    let _ = unsafe { signal::signal(Signal::SIGSEGV, SigHandler::SigDfl) };
    let _ = signal::raise(Signal::SIGSEGV);
}

impl Driver {
    fn new(machine: Machine) -> Result<Self> {
        let append = |path| OpenOptions::new().create(true).append(true).open(path);
        Ok(Self {
            state_path: machine.dir().join(STATE),
            cached: Mutex::default(),
            crashes_before: machine.state()?.crash.count,
            table: Mutex::default(),
            subscribed: AtomicBool::new(false),
            vnpu_changes: AtomicUsize::new(0),
            trace: std::env::var_os("NPU_MOCK_TRACE").map(append).transpose()?,
            machine,
        })
    }

    fn state(&self) -> Reply<Arc<State>> {
        let load = || -> Option<Arc<State>> {
            let inode = fs::metadata(&self.state_path).ok()?.ino();
            let mut cached = self.cached.lock().ok()?;
            if cached.as_ref().is_none_or(|(_, known, _)| *known != inode) {
                let file = File::open(&self.state_path).ok()?;
                let state = serde_json::from_reader(std::io::BufReader::new(&file)).ok()?;
                let inode = file.metadata().ok()?.ino();
                *cached = Some((file, inode, Arc::new(state)));
            }
            cached.as_ref().map(|(_, _, state)| state.clone())
        };
        load().ok_or(abi::INNER_ERROR)
    }

    fn trace(&self, name: &str) {
        if let Some(mut trace) = self.trace.as_ref() {
            let _ = trace.write_all(format!("{name}\n").as_bytes());
        }
    }

    /// What every call goes through first.
    fn enter(&'static self, name: &'static str) -> Reply<Call> {
        self.trace(name);
        let state = self.state()?;
        if state.crash.always || state.crash.count != self.crashes_before {
            segfault();
        }
        let flat = self.machine.spec().family == crate::spec::Family::A950;
        if name.starts_with(if flat { "dcmi_" } else { "dcmiv2_" }) {
            return Err(abi::NOT_SUPPORTED);
        }
        Ok(Call { driver: self, name, state })
    }
}

/// One call in progress.
struct Call {
    driver: &'static Driver,
    name: &'static str,
    state: Arc<State>,
}

impl Call {
    /// The trip to the kernel or the chip, which is what can be slow, hang or fail.
    fn travel(&mut self, chip: Option<u8>) -> Reply {
        self.spend_latency().map_err(|_| abi::INNER_ERROR)?;
        self.troubles_of(self.name, chip)
    }

    fn spend_latency(&self) -> std::io::Result<()> {
        let State { latency, longest_latency, one_lock, .. } = *self.state;
        let spread = longest_latency.saturating_sub(latency);
        if (latency + spread).is_zero() {
            return Ok(());
        }
        // Every process shares it, as they would a lock in the kernel.
        let lock =
            one_lock.then(|| File::open(self.driver.machine.dir().join(EVENTS))).transpose()?;
        lock.as_ref().map(File::lock).transpose()?;
        let random = RandomState::new().hash_one(self.name) as f64 / u64::MAX as f64;
        sleep(latency + spread.mul_f64(random));
        Ok(())
    }

    fn troubles_of(&mut self, name: &str, chip: Option<u8>) -> Reply {
        loop {
            match self.state.effect(name, chip.map(u32::from)) {
                Some(Effect::Hang) => sleep(HANG_RECHECK),
                Some(Effect::Fail(status)) => return Err(status),
                Some(Effect::Sentinel | Effect::HangAfter | Effect::FailAfter(_)) | None => {
                    return Ok(());
                }
            }
            self.state = self.driver.state()?;
        }
    }

    /// The troubles that wait until a call has taken effect.
    fn troubles_after(&self, chip: u8) -> Reply {
        loop {
            match self.driver.state()?.effect(self.name, Some(chip.into())) {
                Some(Effect::HangAfter) => sleep(HANG_RECHECK),
                Some(Effect::FailAfter(status)) => return Err(status),
                _ => return Ok(()),
            }
        }
    }

    fn init(&mut self) -> Reply {
        self.travel(None)?;
        self.wait_for_silent_mcus();
        let table = Table::build(&self.driver.machine, &self.state)?;
        *self.driver.table.lock().map_err(|_| abi::INNER_ERROR)? = Some(Arc::new(table));
        Ok(())
    }

    fn table(&self) -> Reply<Arc<Table>> {
        self.driver.table.lock().ok().and_then(|table| table.clone()).ok_or(abi::INNER_ERROR)
    }
}
