//! A simulated Ascend server. Its state is stored in a directory, so it outlives the programs that
//! use it, and faults can be injected from outside while they run.
//!
//! There are two ways to use it. Built as a shared library, this crate is a `libdcmi.so` that any
//! DCMI program can load. [`open_backend`] calls the same functions without the dynamic loader.
//!
//! The Rust items serve npu-agent and its tests, and are not a stable interface.
#![doc(hidden)]

mod backend;
mod bmc;
mod cards;
mod condition;
mod defaults;
mod driver;
mod fabric;
mod host;
mod initial_state;
mod link_files;
mod link_state;
mod machine;
mod pci;
mod readings;
mod record;
mod record_links;
mod spec;
mod state;
mod vnpu;
mod wear;

pub use backend::open_backend;
pub use bmc::{Bmc, BmcMood, HostAlarm};
pub use driver::bmc::open_bmc;
pub use driver::switches::open_switches;
pub use fabric::{Fabric, PortState, SwitchFault};
pub use link_state::{LinkCounters, LinkDamage, LinkState};
pub use machine::Machine;
pub use pci::{PciBus, PciCard};
pub use record::{RecordedChip, Recording};
pub use spec::{CATALOGUE, Spec};
pub use state::{
    ChipState, Crash, Cure, Effect, Presence, Process, Reset, State, Throttling, Trouble, Vnpu,
};
pub use wear::Wear;
