//! The threads that call the driver.
//!
//! Each chip has one worker each for health, readings, processes, links and partitions. A worker
//! has one call in flight at a time, so a call that never returns stops only that worker.

mod controller;
mod events;
mod health;
mod links;
pub mod partitions;
mod processes;
mod readings;
pub mod reset;
mod start;

pub use start::start;
