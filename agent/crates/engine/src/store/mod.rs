//! Keeps the core's state on disk. A disk that fails never stops the agent from serving.

mod busy;
mod directory;
mod disk;
pub mod handover;
mod leftovers;
mod load;
mod notice;
mod pending;
mod schedule;
mod writer;

pub use busy::StoreBusy;
pub use leftovers::Leftovers;
pub use load::peek;
pub use pending::PendingState;
pub use writer::{Restored, Store};
