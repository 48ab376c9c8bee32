//! Reads `metricConfiguration.json`, the vendor exporter's file for choosing metrics.

use std::time::Duration;

use npu_agent_document::{Document, Item, Mistake, Warnings};
use npu_agent_model::{MetricGroup, Rate, Rates, one_of};

pub const NAME: &str = "metricConfiguration.json";
const MAX_SECONDS: u64 = Rate::LONGEST_INTERVAL.as_secs();

/// The vendor's 26.0 releases have separate groups for a 950's network and optical modules.
const FORMER_GROUPS: [(&str, MetricGroup); 3] = [
    ("network-a5", MetricGroup::Network),
    ("network-npu", MetricGroup::Network),
    ("optical-npu", MetricGroup::Optical),
];

/// As in the vendor's exporter, a group is off unless a sound entry switches it on, and an entry
/// that is not sound leaves the others in force.
pub fn parse(text: &str) -> Result<(Rates, Warnings), Mistake> {
    let document = Document::json(text)?;
    let mut warnings = Warnings::default();
    let mut rates = Rates::from_fn(|_| Rate::Off);
    let mut listed = Vec::new();
    let mut has_intervals = false;
    let mut first_unknown = None;
    for entry in document.root().required_list()? {
        let keys = ["metricsGroup", "state", "intervalSeconds"];
        let [name, state, interval] = entry.lenient_keys(keys, &mut warnings)?;
        has_intervals |= !interval.is_absent();
        let group = match read_group(&name) {
            Ok(group) => group,
            Err(mistake) => {
                warnings.add(mistake.followed_by("the entry is skipped"));
                first_unknown.get_or_insert(mistake);
                continue;
            }
        };
        listed.push(group);
        match read_rate(&state, &interval) {
            Ok(Rate::Off) => {}
            Ok(rate) => rates.set(group, rate),
            Err(mistake) => warnings.add(mistake.followed_by("the entry counts as OFF")),
        }
    }
    // Nobody means to switch every metric off with a file that names no group.
    if let Some(mistake) = first_unknown.filter(|_| listed.is_empty()) {
        return Err(mistake);
    }
    // Until 26.1, which also brought the intervals, the series of `utilization` were in `npu`.
    if !has_intervals && !listed.contains(&MetricGroup::Utilization) {
        rates.set(MetricGroup::Utilization, rates.of(MetricGroup::Npu));
    }
    Ok((rates, warnings))
}

fn read_group(name: &Item) -> Result<MetricGroup, Mistake> {
    let text = name.text()?;
    let group = one_of(text, &FORMER_GROUPS).or_else(|_| one_of(text, &MetricGroup::named()));
    group.map_err(|why| name.mistake(why))
}

fn read_rate(state: &Item, interval: &Item) -> Result<Rate, Mistake> {
    if !state.required::<bool>()? {
        return Ok(Rate::Off);
    }
    // To the vendor, -1 means "read once". Such a reading would go stale.
    if interval.is_absent() || interval.text()? == "-1" {
        return Ok(Rate::Usual);
    }
    Ok(Rate::Every(Duration::from_secs(interval.number(1..=MAX_SECONDS, 0)?)))
}
