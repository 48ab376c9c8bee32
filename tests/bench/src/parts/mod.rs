//! The parts that `--only` chooses from.

pub mod api;
pub mod data;
pub mod fleet;
pub mod flood;
pub mod growth;
pub mod idle;
pub mod latency;
pub mod recovery;
pub mod volcano;
