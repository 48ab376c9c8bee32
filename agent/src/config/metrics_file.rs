//! The vendor exporter's file for choosing metrics. The `metric-groups` setting overrides it.

use std::path::PathBuf;
use std::time::Duration;

use npu_agent_document::{Document, Item, Mistake};
use npu_agent_engine::watched_files::{self, Files, Location};
use npu_agent_model::{MetricGroup, Rate, Rates};
use thiserror::Error;

use super::settings::Settings;

const ON_HOST: &str = "/user/mind-cluster/npu-exporter-config/metricConfiguration.json";
const MAX_SECONDS: u64 = Rate::LONGEST_INTERVAL.as_secs();

/// The vendor's 26.0 releases have separate groups for a 950's network and optical modules.
const FORMER_GROUPS: [(&str, MetricGroup); 3] = [
    ("network-a5", MetricGroup::Network),
    ("network-npu", MetricGroup::Network),
    ("optical-npu", MetricGroup::Optical),
];

#[derive(Debug, Error)]
#[error("{} is ignored: {why}", path.display())]
pub struct IgnoredFile {
    path: PathBuf,
    why: String,
}

/// The file in the policy directory, or else the one where the vendor's exporter had it.
pub struct MetricsFile {
    pub locations: [Location; 2],
}

impl MetricsFile {
    pub const NAME: &str = "metricConfiguration.json";

    pub fn of(settings: &Settings) -> Self {
        let own = Location::Own(settings.policy_dir.join(Self::NAME));
        let on_host = Location::OnHost { root: settings.host_root.clone(), path: ON_HOST };
        Self { locations: [own, on_host] }
    }

    /// `None` if the file has not been read yet.
    pub fn rates(&self, files: &Files) -> Option<Result<Rates, IgnoredFile>> {
        for path in self.locations.iter().map(Location::path) {
            let rates = match files.get(&path)? {
                Ok(None) => continue,
                Ok(Some(text)) => parse(text).map_err(|mistake| mistake.to_string()),
                Err(why) => Err(why.clone()),
            };
            return Some(rates.map_err(|why| IgnoredFile { path, why }));
        }
        Some(Ok(Rates::USUAL))
    }

    /// A mistake in the choice of metrics must not cost the node its chips.
    pub fn rates_or_usual(&self, files: &Files) -> Rates {
        self.rates(files).and_then(Result::ok).unwrap_or(Rates::USUAL)
    }

    /// For use before the runtime starts.
    pub fn read_once(&self) -> Rates {
        self.rates_or_usual(&watched_files::read_once(self.locations.clone()))
    }
}

/// A group that the file does not list is off.
pub fn parse(text: &str) -> Result<Rates, Mistake> {
    let document = Document::json(text)?;
    let mut listed = Rates::USUAL;
    let mut former_groups = Vec::new();
    for entry in document.root().required_list()? {
        let [group, state, interval] = entry.keys(["metricsGroup", "state", "intervalSeconds"])?;
        let name = group.text()?;
        let rate = if state.required()? { read_interval(&interval)? } else { Rate::Off };
        match FORMER_GROUPS.iter().find(|(former, _)| former.eq_ignore_ascii_case(name)) {
            Some((_, successor)) => former_groups.push((*successor, rate)),
            None => listed.choose(name, rate).map_err(|why| group.mistake(why))?,
        }
    }
    let mut all_off = Rates::USUAL;
    for (_, group) in MetricGroup::named() {
        all_off.set(group, Rate::Off);
    }
    let mut rates = listed.or(all_off);
    for (group, rate) in former_groups {
        if rates.of(group) == Rate::Off {
            rates.set(group, rate);
        }
    }
    Ok(rates)
}

fn read_interval(interval: &Item) -> Result<Rate, Mistake> {
    // To the vendor, -1 means "read once". Such a reading would go stale.
    if interval.is_absent() || interval.text()? == "-1" {
        return Ok(Rate::Usual);
    }
    Ok(Rate::Every(Duration::from_secs(interval.number(1..=MAX_SECONDS, 0)?)))
}
