//! The command line.

mod bundle;
mod cdi;
mod check_config;
mod cleanup;
mod cluster_flags;
mod command;
mod doctor;
mod fleet;
pub mod history;
mod invocation;
mod mock;
mod name;
mod object_name;
mod operate;
mod output;
mod plugin_completion;
mod remote;
mod report;
mod runtime;
mod why;

pub use command::run;
pub use name::Name;
