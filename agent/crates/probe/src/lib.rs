//! The process that calls the driver, and its supervision. No other crate opens a backend.
//!
//! This crate is internal to npu-agent, and has no stable interface.
//!
//! The driver can hang or crash, builds its chip table once, cannot be unloaded, and needs
//! `LD_LIBRARY_PATH` from the start. So the agent runs its own binary again as a probe, and only
//! the probe holds a backend. `child` runs in the probe, `supervisor` runs in the agent, and
//! `protocol` is what they send each other.

mod child;
mod config;
pub mod privileges;
mod process_group;
mod protocol;
mod requested_modes;
mod supervisor;

pub use child::serve;
pub use config::{BackendChoice, DriverConfig};
pub use requested_modes::RequestedModes;
pub use supervisor::{supervise, survey, watch_fabric, watch_host};
