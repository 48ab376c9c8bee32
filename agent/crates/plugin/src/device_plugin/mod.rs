//! Offers chips to kubelet as extended resources, through the device plugin API.
//!
//! Kubelet admits one pod at a time and has no time-out, so one slow answer would stop every pod on
//! the node. Each answer therefore comes from the snapshot, or under Volcano within a deadline.

mod allocatable;
mod busy_ids;
mod chip_specs;
mod device_list;
mod directory;
mod error;
mod inject;
mod plugin;
mod preference;
mod registration;
mod resource;
mod serve;
mod service;
mod units;
mod volcano;
mod withdrawn;

pub use serve::serve;
