//! `npu-agent doctor`: why this node would not work, and the cure.
//!
//! The checks only read. Each runs on its own thread with a deadline, so none can hang the command.

mod acceptance;
mod access;
mod advice;
mod api;
mod by_chip;
mod cdi;
mod certificates;
mod checks;
mod chips;
mod cluster;
mod clusterd;
mod confinement;
mod containers;
mod device_nodes;
mod dra;
mod driver;
mod driver_calls;
mod evidence;
mod host;
mod host_files;
mod kubelet;
mod permissions;
mod report;
mod running_agent;
mod slots;
mod timed_task;
mod validity;

pub use access::{Review, review_access};
pub use checks::{examine, examine_without_driver};
pub use host::in_container;
