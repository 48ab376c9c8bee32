//! Mutation fuzzing, for the unit tests of every crate.
//!
//! `FUZZ_SEED` chooses other inputs, and `FUZZ_SCALE` multiplies their number.

#![allow(clippy::unwrap_used, reason = "only tests use this crate")]

mod bytes;
mod json;

pub use bytes::{Edit, edits, mutate, run, text};
pub use json::json;
