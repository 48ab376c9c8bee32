//! The vendor exporter's file for choosing metrics. The `metric-groups` setting overrides it.

use std::path::PathBuf;
use std::time::Duration;

use npu_agent_engine::text_file;
use npu_agent_model::{MetricGroup, Rate, Rates, Value};
use npu_hal::Host;
use serde::Deserialize;
use thiserror::Error;

use super::settings::Settings;

const FILE: &str = "metricConfiguration.json";
const HOST_DIRECTORY: &str = "/user/mind-cluster/npu-exporter-config";
const MAX_SECONDS: i64 = Rate::LONGEST_INTERVAL.as_secs().cast_signed();

#[derive(Debug, Error)]
#[error("{} is ignored: {why}", path.display())]
pub struct IgnoredFile {
    path: PathBuf,
    why: ParseError,
}

#[derive(Debug, Error)]
enum ParseError {
    #[error("{0}")]
    Unreadable(String),
    #[error("{0}")]
    Json(serde_json::Error),
    #[error("state of {group:?}: {why}")]
    State { group: String, why: String },
    #[error("intervalSeconds of {0:?} is not 1 to {MAX_SECONDS}, or -1")]
    Interval(String),
    /// A group is unknown, or is listed twice with different rates.
    #[error("{0}")]
    Group(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Entry {
    metrics_group: String,
    state: String,
    interval_seconds: Option<i64>,
}

impl Entry {
    fn rate(&self) -> Result<Rate, ParseError> {
        let group = || self.metrics_group.clone();
        let on = bool::parse(self.state.trim())
            .map_err(|why| ParseError::State { group: group(), why })?;
        if !on {
            return Ok(Rate::Off);
        }
        match self.interval_seconds {
            // To the vendor, -1 means "read once". Such a reading would go stale.
            None | Some(-1) => Ok(Rate::Usual),
            Some(seconds @ 1..=MAX_SECONDS) => {
                Ok(Rate::Every(Duration::from_secs(seconds.cast_unsigned())))
            }
            Some(_) => Err(ParseError::Interval(group())),
        }
    }
}

/// A group that the file does not list is off.
fn parse(text: &str) -> Result<Rates, ParseError> {
    let mut listed = Rates::USUAL;
    for entry in serde_json::from_str::<Vec<Entry>>(text).map_err(ParseError::Json)? {
        listed.choose(&entry.metrics_group, entry.rate()?).map_err(ParseError::Group)?;
    }
    let mut all_off = Rates::USUAL;
    for (_, group) in MetricGroup::named() {
        all_off.set(group, Rate::Off);
    }
    Ok(listed.or(all_off))
}

/// Reads the file in the policy directory, or else the one where the vendor's exporter had it.
pub fn read(settings: &Settings) -> Result<Rates, IgnoredFile> {
    let on_host = Host::new(&settings.host_root).locate(format!("{HOST_DIRECTORY}/{FILE}"));
    for path in [Some(settings.policy_dir.join(FILE)), on_host].into_iter().flatten() {
        let rates = match text_file::read(&path) {
            Ok(None) => continue,
            Ok(Some(text)) => parse(&text),
            Err(why) => Err(ParseError::Unreadable(why.to_string())),
        };
        return rates.map_err(|why| IgnoredFile { path, why });
    }
    Ok(Rates::USUAL)
}
