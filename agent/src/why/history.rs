//! What happened to a pod's chips, and to the pod because of them, from the agent's Events.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use npu_agent_model::format_duration;

use super::eviction;
use super::facts::{Facts, time_of};
use super::node_health::with_meanings;
use super::report::{Incident, shortened};

const VERDICTS: [&str; 4] = ["NPUFaulty", "NPUWithheld", "NPUNetworkUnhealthy", "NPUFit"];
/// A pod gets this Event when its chip degrades. It changes no verdict.
const REPORTED: &str = "NPUReported";
const MAX_INCIDENTS: usize = 30;

/// The chip whose new verdict the Event announces. Each such message starts with the chip's id.
pub fn chip_in(event: &Event) -> Option<&str> {
    let first_word = event.message.as_deref()?.split(' ').next()?;
    VERDICTS.contains(&event.reason.as_deref()?).then(|| first_word.trim_end_matches(':'))
}

/// The pod's Events, and the node's about `chips`, or about any chip if `chips` is `None`.
pub fn of(facts: &Facts, chips: Option<&BTreeSet<String>>) -> Vec<Incident> {
    let mut events: Vec<_> = facts.events.iter().filter(|event| chip_in(event).is_some()).collect();
    // The agent announces each change both on the pod and on the node.
    let change =
        |event: &Event| (chip_in(event).map(str::to_owned), event.reason.clone(), time_of(event));
    let on_pod: BTreeSet<_> = events.iter().map(|event| change(event)).collect();
    events.extend(facts.node_events.iter().filter(|event| {
        chip_in(event).is_some_and(|chip| chips.is_none_or(|chips| chips.contains(chip)))
            && !on_pod.contains(&change(event))
    }));
    let is_about_eviction = |event: &&Event| {
        event.reason.as_deref().is_some_and(|reason| eviction::REASONS.contains(&reason))
    };
    events.extend(facts.events.iter().filter(is_about_eviction));
    events.extend(facts.events.iter().filter(|event| event.reason.as_deref() == Some(REPORTED)));
    events.sort_by_key(|event| time_of(event));
    let latest = events.iter().skip(events.len().saturating_sub(MAX_INCIDENTS));
    let incidents = latest.map(|event| {
        let time = time_of(event);
        let seconds =
            time.map(|time| facts.now.duration_since(time).as_secs().max(0).unsigned_abs());
        Incident {
            time: time.map(|time| time.to_string()),
            age: seconds.map_or("At some time".to_owned(), |seconds| {
                format!("{} ago", format_duration(Duration::from_secs(seconds)))
            }),
            reason: event.reason.clone().unwrap_or_default(),
            message: with_meanings(&shortened(event.message.as_deref().unwrap_or_default())),
        }
    });
    incidents.collect()
}
