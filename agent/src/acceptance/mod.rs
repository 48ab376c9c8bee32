//! Runs the acceptance test that the core orders.
//!
//! The agent does not start the test's program itself. It starts its own binary again as a keeper,
//! which enters the host, runs the program, and kills all that the program has started when the
//! program ends, the test is stopped or the agent dies. `runner` is the agent's side.

mod host;
mod keeper;
mod output;
mod processes;
mod runner;

pub use keeper::{Target, keep};
pub use runner::run_tests;
