//! The code that runs in the probe's process.

mod alarms;
mod backend;
mod commands;
mod context;
mod last_seen;
mod latest_answer;
mod live_timing;
mod pace;
mod reporter;
mod reset_barrier;
mod serve;
mod stopwatch;
mod workers;

pub use serve::serve;
