//! The command line.

mod cdi;
mod check_config;
mod cleanup;
mod command;
mod doctor;
mod fleet;
mod mock;
mod operate;
mod output;
mod runtime;

pub use command::run;
