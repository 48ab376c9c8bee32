//! The mock's C interface. DCMI has no handles, so a process keeps its driver state in one static.
#![allow(unsafe_code)]

pub mod bmc;
mod caller;
mod degradation;
mod endpoints;
mod error_log;
mod events;
mod exports;
mod links;
mod mcu;
mod process_list;
mod queries;
mod reply;
mod reset;
mod sharing;
pub mod switches;
mod table;
mod text;

use std::ffi::{CStr, OsStr};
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
use reply::Reply;
use table::Table;

use crate::host::MACHINE_LINK;
use crate::machine::{EVENTS, Machine, STATE};
use crate::state::{Effect, State};

const HANG_RECHECK: Duration = Duration::from_millis(20);

static DRIVER: OnceLock<Driver> = OnceLock::new();

struct Driver {
    machine: Machine,
    state_path: PathBuf,
    /// The parsed state file. Keeping the file open stops its inode from being reused, so a
    /// different inode at the path always means a newer state.
    cached: Mutex<Option<(File, u64, Arc<State>)>>,
    crashes_before: u64,
    table: Mutex<Option<Arc<Table>>>,
    subscribed: AtomicBool,
    /// How many calls are creating or destroying a vNPU now.
    vnpu_changes: AtomicUsize,
    trace: Option<File>,
}

/// Binds this process to a machine, so that the library does not search for one.
pub fn attach(machine: Machine) -> Result<()> {
    DRIVER.set(Driver::new(machine)?).map_err(|_| anyhow!("this process already has a machine"))
}

fn driver() -> Reply<&'static Driver> {
    if let Some(driver) = DRIVER.get() {
        return Ok(driver);
    }
    let dir = std::env::var_os("NPU_MOCK_DIR").map(PathBuf::from).or_else(find_machine_link);
    let opened = Machine::open(&dir.ok_or(abi::INNER_ERROR)?).and_then(Driver::new);
    let opened = opened.map_err(|error| {
        // The real library prints to standard output too.
        let _ = writeln!(std::io::stdout(), "mock libdcmi: {error:#}");
        abi::INNER_ERROR
    })?;
    Ok(DRIVER.get_or_init(|| opened))
}

fn find_machine_link() -> Option<PathBuf> {
    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: on success `dladdr` fills `info` with a name that lives as long as this library.
    let file = unsafe {
        if libc::dladdr(find_machine_link as *const _, info.as_mut_ptr()) == 0 {
            return None;
        }
        CStr::from_ptr(info.assume_init().dli_fname)
    };
    Some(Path::new(OsStr::from_bytes(file.to_bytes())).with_file_name(MACHINE_LINK))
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

    /// Starts a call: traces it, crashes if a crash was injected, and rejects functions of the
    /// wrong API version.
    fn enter(&'static self, name: &'static str) -> Reply<Call> {
        self.trace(name);
        let state = self.state()?;
        if state.crash.always || state.crash.count != self.crashes_before {
            segfault();
        }
        let uses_v2_api = self.machine.spec().family == crate::spec::Family::A950;
        if name.starts_with(if uses_v2_api { "dcmi_" } else { "dcmiv2_" }) {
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
    /// Simulates the request to the kernel or the chip, which is the part of a call that can be
    /// slow, hang or fail.
    fn round_trip(&mut self, chip: Option<u8>) -> Reply {
        self.simulate_latency().map_err(|_| abi::INNER_ERROR)?;
        self.apply_troubles(self.name, chip)
    }

    fn simulate_latency(&self) -> std::io::Result<()> {
        let State { latency, longest_latency, one_lock, .. } = *self.state;
        let spread = longest_latency.saturating_sub(latency);
        if (latency + spread).is_zero() {
            return Ok(());
        }
        // All processes lock the same file, as they would share a lock in the kernel.
        let _lock = if one_lock {
            let file = File::open(self.driver.machine.dir().join(EVENTS))?;
            file.lock()?;
            Some(file)
        } else {
            None
        };
        let random = RandomState::new().hash_one(self.name) as f64 / u64::MAX as f64;
        sleep(latency + spread.mul_f64(random));
        Ok(())
    }

    fn apply_troubles(&mut self, name: &str, chip: Option<u8>) -> Reply {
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

    /// Applies `HangAfter` and `FailAfter`, once the call has taken effect.
    fn apply_troubles_after_effect(&self, chip: u8) -> Reply {
        loop {
            match self.driver.state()?.effect(self.name, Some(chip.into())) {
                Some(Effect::HangAfter) => sleep(HANG_RECHECK),
                Some(Effect::FailAfter(status)) => return Err(status),
                _ => return Ok(()),
            }
        }
    }

    fn init(&mut self) -> Reply {
        self.round_trip(None)?;
        self.wait_for_silent_mcus();
        let table = Table::build(&self.driver.machine, &self.state)?;
        *self.driver.table.lock().map_err(|_| abi::INNER_ERROR)? = Some(Arc::new(table));
        Ok(())
    }

    fn table(&self) -> Reply<Arc<Table>> {
        self.driver.table.lock().ok().and_then(|table| table.clone()).ok_or(abi::INNER_ERROR)
    }
}
