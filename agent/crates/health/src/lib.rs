//! What is wrong with each chip: liveness, faults and their rules, node alarms and cordons.
//!
//! This crate is internal to npu-agent, and has no stable interface.

mod chip;
mod cluster_overrides;
mod confirmation;
mod degradation;
mod detector;
mod detectors;
mod escalation;
mod faults;
mod kept_rule;
mod liveness;
mod node;
mod node_alarms;
mod port_faults;
mod repeat_faults;
mod workload;

pub use chip::ChipHealth;
pub use node::{Health, Surroundings};
