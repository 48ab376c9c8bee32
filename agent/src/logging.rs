use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::{self, MakeWriter};
use tracing_subscriber::prelude::*;

use crate::config::{LogFormat, Settings};

pub fn start(settings: &Settings, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    let lines = fmt::layer().with_target(false).with_writer(writer).log_internal_errors(false);
    let lines = match settings.log_format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let ours = Targets::new()
        .with_default(settings.log_level.min(Level::WARN))
        // It logs every failed request. We log an outage when it begins and ends.
        .with_target("kube_client::client", LevelFilter::OFF)
        .with_target(env!("CARGO_CRATE_NAME"), settings.log_level);
    tracing_subscriber::registry().with(lines).with(ours).init();
}
