//! The `npu-agent` binary: its command line and settings, and the wiring of the other crates.

mod acceptance;
mod admin;
mod agent;
mod allocator;
mod bundle;
mod cleanup;
mod cli;
mod config;
mod demo;
mod doctor;
mod drop_in;
mod logging;
mod printable_json;
mod report;
mod why;

use std::io::{self, Write};
use std::process::ExitCode;

use npu_agent_model::printable_lines;

fn main() -> ExitCode {
    allocator::use_one_heap();
    let name = cli::Name::of_this_process();
    match cli::run(name) {
        Ok(code) => code,
        Err(error) if is_stdout_closed(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let message = printable_lines(&format!("{error:#}"));
            let _ = writeln!(io::stderr(), "{}: {message}", name.typed());
            ExitCode::FAILURE
        }
    }
}

/// Whether the reader of our output, such as `head`, has closed the pipe. That is not a failure.
/// Every other broken pipe is wrapped in a context, so it is not the outermost error.
fn is_stdout_closed(error: &anyhow::Error) -> bool {
    let bare = error.chain().next().and_then(|outermost| outermost.downcast_ref::<io::Error>());
    bare.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
