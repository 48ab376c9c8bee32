//! Sets up the log.

use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::{self, MakeWriter};
use tracing_subscriber::prelude::*;

use crate::config::{LogFormat, Settings};

/// A filter matches targets by prefix, so this covers the binary and every `npu-agent-*` crate.
const OUR_TARGETS: &str = "npu_agent";

pub fn start(settings: &Settings, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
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
}
