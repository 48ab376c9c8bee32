//! Keeps the core's state on disk. A disk that fails never stops the agent from serving.

mod busy;
mod directory;
pub mod handover;
mod writer;

pub use busy::StoreBusy;
pub use directory::{Leftovers, STATE};
pub use writer::{Restored, Store};
