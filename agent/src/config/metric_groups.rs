//! The choice of metrics: the `metric-groups` setting, and the vendor's file for it.

use std::time::Duration;

use npu_hal::Host;
use serde::Deserialize;

use super::value::one_of;
use super::{Settings, Value};
use npu_agent_model::{MetricGroup, Rate, Rates};
use npu_agent_engine::text_file;

const FILE: &str = "metricConfiguration.json";
const HOST_FOLDER: &str = "/user/mind-cluster/npu-exporter-config";
const MAX_SECONDS: i64 = 86_400;

fn choose(rates: &mut Rates, name: &str, rate: Rate) -> Result<(), String> {
    match rates.set(one_of(name.trim(), &MetricGroup::named())?, rate) {
        Some(earlier) if earlier != rate => Err(format!("{name:?} is given twice")),
        _ => Ok(()),
    }
}

impl Value for Rates {
    fn parse(text: &str) -> Result<Self, String> {
        let mut rates = Self::USUAL;
        for choice in text.split(',').map(str::trim).filter(|it| !it.is_empty()) {
            let unknown = || {
                format!("{choice:?} is not like optical=off, optical=on or hccs=10s (1s to 24h)")
            };
            let (name, rate) = choice.split_once('=').ok_or_else(unknown)?;
            let allowed = Duration::from_secs(1)..=Duration::from_secs(MAX_SECONDS.cast_unsigned());
            let interval =
                humantime::parse_duration(rate.trim()).ok().filter(|it| allowed.contains(it));
            let switch = one_of(rate.trim(), &[("on", Rate::Usual), ("off", Rate::Off)]);
            choose(
                &mut rates,
                name,
                interval.map(Rate::Every).or(switch.ok()).ok_or_else(unknown)?,
            )?;
        }
        Ok(rates)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Entry {
    metrics_group: String,
    state: String,
    interval_seconds: Option<i64>,
}

fn parse_file(text: &str) -> Result<Rates, String> {
    let (mut listed, mut rest) = (Rates::USUAL, Rates::USUAL);
    for entry in serde_json::from_str::<Vec<Entry>>(text).map_err(|error| error.to_string())? {
        let name = &entry.metrics_group;
        let on =
            bool::parse(entry.state.trim()).map_err(|why| format!("state of {name:?}: {why}"))?;
        let rate = match entry.interval_seconds {
            _ if !on => Rate::Off,
            // To the vendor, -1 means "read once". Such a reading would go stale.
            None | Some(-1) => Rate::Usual,
            Some(seconds @ 1..=MAX_SECONDS) => {
                Rate::Every(Duration::from_secs(seconds.cast_unsigned()))
            }
            Some(_) => {
                return Err(format!(
                    "intervalSeconds of {name:?} is not 1 to {MAX_SECONDS}, or -1"
                ));
            }
        };
        choose(&mut listed, name, rate)?;
    }
    for (_, group) in MetricGroup::named() {
        rest.set(group, Rate::Off);
    }
    Ok(listed.or(rest))
}

/// What the file in the policy folder chooses, or else the one that the vendor's exporter read.
pub fn from_file(settings: &Settings) -> Result<Rates, String> {
    let on_host = Host::new(&settings.host_root).locate(format!("{HOST_FOLDER}/{FILE}"));
    for path in [Some(settings.policy_dir.join(FILE)), on_host].into_iter().flatten() {
        let rates =
            text_file::read(&path).and_then(|text| text.as_deref().map(parse_file).transpose());
        if let Some(rates) = rates.map_err(|why| format!("{} is ignored: {why}", path.display()))? {
            return Ok(rates);
        }
    }
    Ok(Rates::USUAL)
}
