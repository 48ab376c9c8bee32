//! A simulated Ascend server. It lives in a folder, so it outlives the programs that use it and
//! can be broken from outside while they run.
//!
//! It has two faces. Built as a shared library, this crate is a `libdcmi.so` that any DCMI program
//! can load. [`open_backend`] reaches the same functions without the loader.
//!
//! The Rust items serve npu-agent and its tests, and are not a stable interface.
#![doc(hidden)]

mod backend;
mod bmc;
mod condition;
mod driver;
mod fabric;
mod host;
mod machine;
mod pci;
mod readings;
mod record;
mod spec;
mod state;
mod vnpu;

pub use backend::open_backend;
pub use bmc::{Bmc, BmcMood, HostAlarm};
pub use driver::bmc::open_bmc;
pub use driver::switches::open_switches;
pub use fabric::{Fabric, PortState, SwitchFault};
pub use machine::Machine;
pub use pci::{PciBus, PciCard};
pub use record::{RecordedChip, Recording};
pub use spec::{CATALOGUE, Spec};
pub use state::{ChipState, Crash, Cure, Effect, Presence, Process, Reset, State, Trouble};
pub use vnpu::Vnpu;
