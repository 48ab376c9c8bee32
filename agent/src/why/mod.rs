//! Tells a pod's owner why it has no chips or cannot use them, and what happened to them.
//!
//! `gather` reads what the user may read. Everything else is a function of those facts.

mod admission;
mod chips;
mod claims;
mod diagnose;
mod eviction;
mod facts;
mod gather;
mod history;
mod node_fit;
mod node_health;
mod pending;
mod reader;
mod report;
mod requests;
mod room;
mod start;

pub use diagnose::diagnose;
pub use gather::gather;
