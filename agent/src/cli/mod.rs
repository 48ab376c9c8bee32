//! The command line.

mod cdi;
mod cleanup;
mod command;
mod doctor;
mod fleet;
mod mock;
mod operate;
mod output;
mod runtime;

pub use command::run;
