//! The parts that `--only` chooses from.

pub mod api;
pub mod data;
pub mod flood;
pub mod growth;
pub mod idle;
pub mod latency;
pub mod volcano;
