//! Sets up the log.

mod stderr;
mod tail;

use std::io::{self, Write};
use std::sync::Mutex;

use npu_agent_model::printable;
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

pub use self::stderr::NonBlockingStderr;
pub use self::tail::LogTail;
use crate::config::{LogFormat, Settings};
use crate::printable_json::printable_json;

/// A filter matches targets by prefix, so this covers the binary and every `npu-agent-*` crate.
const OUR_TARGETS: &str = "npu_agent";

pub fn start(settings: &Settings, output: impl Write + Send + 'static) -> LogTail {
    let clean = match settings.log_format {
        LogFormat::Text => printable,
        LogFormat::Json => printable_json,
    };
    let tail = LogTail::default();
    let writer = Mutex::new(PrintableLines { output, clean, tail: tail.clone() });
    let lines = fmt::layer().with_target(false).with_writer(writer).log_internal_errors(false);
    let lines = match settings.log_format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let level = Level::from(settings.log_level);
    let filter = Targets::new()
        // Libraries log only warnings and errors.
        .with_default(level.min(Level::WARN))
        // kube logs every failed request. The agent logs an outage when it begins and ends.
        .with_target("kube_client::client", LevelFilter::OFF)
        .with_target(OUR_TARGETS, level);
    tracing_subscriber::registry().with(lines).with(filter).init();
    tail
}

/// Keeps control characters out of the log, whichever way a message or a library has included them.
/// The log writes each line in one call.
struct PrintableLines<W> {
    output: W,
    clean: fn(&str) -> String,
    tail: LogTail,
}

impl<W: Write> Write for PrintableLines<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(line));
        let text = (self.clean)(&text) + "\n";
        self.tail.add(&text);
        self.output.write_all(text.as_bytes())?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
