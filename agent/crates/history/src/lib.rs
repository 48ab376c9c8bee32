//! What happened to each chip, and its readings of the last minutes. No verdict depends on either.
//!
//! `tracker` turns the engine's decisions into entries, `record` folds those that repeat, and
//! `archive` keeps them in one file for each chip. Readers use a [`History`].
//!
//! This crate is internal to npu-agent, and has no stable interface.

mod archive;
mod bucket;
mod class;
mod contents;
mod directory;
mod entry;
mod events;
mod handle;
mod identity;
mod line;
mod live;
mod point;
mod query;
mod record;
mod recorder;
mod task;
#[cfg(test)]
mod tests;
mod thinning;
mod tracker;

pub use directory::{DIRECTORY, inherit, remove_all};
pub use entry::{Entry, kind, time_text};
pub use handle::{History, ReadError};
pub use identity::Identity;
pub use point::Point;
pub use query::{ChipHistory, MAX_ENTRIES, MAX_RECORDINGS, Query, Report, read_directory};
