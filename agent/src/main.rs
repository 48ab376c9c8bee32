mod admin;
mod agent;
mod backoff;
mod cli;
mod clock;
mod config;
mod core;
mod demo;
mod engine;
mod http;
mod kubelet;
mod logging;
mod probe;
mod readings;
mod views;

use std::io::{self, Write};
use std::process::ExitCode;

fn main() -> ExitCode {
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "npu-agent: {error:#}");
            ExitCode::FAILURE
        }
    }
}
