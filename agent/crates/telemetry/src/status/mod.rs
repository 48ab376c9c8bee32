//! The document behind `status --json`. Scripts read it, so fields may be added but not changed.
//!
//! The doc comments of its structs and fields are the text of `docs/reference/status-json.md`.

mod chip;
mod containers;
mod eviction;
mod fault_count;
mod host;
mod last_test;
mod node;
mod pcie;
mod reason;
mod sharing;
pub mod table;

pub(crate) use chip::ChipState;
pub use chip::{Chip, Readings};
pub use fault_count::FaultCount;
pub use node::Status;
pub use reason::Reason;
