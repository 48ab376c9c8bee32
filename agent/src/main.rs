mod admin;
mod agent;
mod api;
mod backoff;
mod cdi;
mod cleanup;
mod cli;
mod clock;
mod cluster;
mod config;
mod core;
mod demo;
mod doctor;
mod dra;
mod drop_in;
mod engine;
mod excerpt;
#[cfg(test)]
#[path = "../../tests/fuzz/fuzzer.rs"]
mod fuzzer;
mod http;
#[cfg(test)]
mod json_fuzzer;
mod kubelet;
mod logging;
mod mindcluster;
mod pod;
mod policy;
mod probe;
mod readings;
mod socket_name;
mod status;
mod store;
mod tally;
mod text_file;
mod reader;

use std::io::{self, Write};
use std::process::ExitCode;

fn main() -> ExitCode {
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if reader_left(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "npu-agent: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// A reader that has seen enough, such as `head`, is no error. Other broken pipes have a context.
fn reader_left(error: &anyhow::Error) -> bool {
    let bare = error.chain().next().and_then(|outermost| outermost.downcast_ref::<io::Error>());
    bare.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
