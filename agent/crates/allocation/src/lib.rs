//! Who has each chip, and who may get it: usage, the id map, leases, vNPUs and placement.
//!
//! This crate is internal to npu-agent, and has no stable interface.

mod attribution;
mod chip;
mod holders;
mod id_map;
mod lease_table;
mod leasing;
mod node;
mod partitions;
pub mod placement;
mod usage;
mod users;

pub use leasing::Fitness;
pub use node::Allocations;
pub use users::ChipUsers;
