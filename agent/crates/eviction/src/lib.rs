//! Which pods must leave their chips: the readiness gate, and eviction with all of its guards.
//!
//! Nothing here is stored. A restarted agent learns everything again, and begins each delay anew.
//!
//! This crate is internal to npu-agent, and has no stable interface.

mod case;
mod faults;
mod gate;
mod group;
mod history;
mod node;
mod pods;
mod spare;

pub use faults::Confirm;
pub use node::{Decided, Evictions};
pub use pods::Listing;
