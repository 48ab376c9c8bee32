//! Which chips a pod has, and their health now.

use std::collections::{BTreeMap, BTreeSet};

use npu_agent_cluster::{AGENT_WILL_EVICT, KUBELET_WILL_NOT_EVICT};
use npu_agent_mindcluster::pod_annotations::REAL;
use npu_agent_mindcluster::split;

use super::facts::{Facts, Subject};
use super::node_health::{
    Severity, Trouble, chip_of, has_agent, split_summary, troubles, with_meanings,
};
use super::report::{Cause, Finding, ask_for};
use super::{claims, eviction, history, start};

/// The chips that the agent or the vendor's plugin has recorded on the pod.
pub fn annotated(pod: &Subject) -> BTreeSet<String> {
    split(pod.annotations.get(REAL).map_or("", String::as_str)).map(chip_of).collect()
}

pub fn of(facts: &Facts, pod: &Subject) -> BTreeSet<String> {
    let claimed = facts.claims.values().flatten().flat_map(claims::devices);
    let mut chips = annotated(pod);
    chips.extend(claimed.map(|(_, device)| chip_of(&device)));
    // The agent sends a pod Events only about its own chips.
    chips.extend(facts.events.iter().filter_map(history::chip_in).map(str::to_owned));
    chips
}

/// What the latest Event about each of the pod's chips says is wrong with it.
fn announced(facts: &Facts) -> Vec<Trouble> {
    let about_chips =
        facts.events.iter().filter_map(|event| Some((history::chip_in(event)?, event)));
    let latest = BTreeMap::from_iter(about_chips).into_values();
    let troubles = latest.filter_map(|event| {
        let severity = match event.reason.as_deref()? {
            "NPUFaulty" => Severity::Faulty,
            "NPUWithheld" => Severity::Withheld,
            "NPUNetworkUnhealthy" => Severity::Network,
            _ => return None,
        };
        let (chip, why) = split_summary(event.message.as_deref()?)?;
        let why = with_meanings(
            why.trim_end_matches(AGENT_WILL_EVICT).trim_end_matches(KUBELET_WILL_NOT_EVICT),
        );
        Some(Trouble { chip: chip.to_owned(), severity, why })
    });
    troubles.collect()
}

/// The chips that kubelet shows as unhealthy in the pod's status, where that feature is on.
fn unhealthy_in_status(pod: &Subject) -> impl Iterator<Item = Trouble> {
    let resources =
        start::statuses(pod).flat_map(|own| own.allocated_resources_status.iter().flatten());
    let devices = resources.flat_map(|resource| resource.resources.iter().flatten());
    let unhealthy = devices.filter(|device| device.health.as_deref() == Some("Unhealthy"));
    unhealthy.map(|device| Trouble {
        chip: chip_of(device.resource_id.rsplit(['/', '=']).next().unwrap_or_default()),
        severity: Severity::Faulty,
        why: "kubelet reports it as unhealthy".to_owned(),
    })
}

pub fn explain(facts: &Facts, pod: &Subject, node_name: &str) -> Vec<Finding> {
    let (node, device_info) = (facts.node(node_name), facts.device_info_of(node_name));
    let own = of(facts, pod);
    let mut present = troubles(node, device_info);
    present.retain(|trouble| own.contains(&trouble.chip));
    // A pod that has ended gets no more Events, so its last ones say how its chips were then.
    if pod.has_ended() {
        present.clear();
    }
    let knows_unfit = !pod.has_ended() && (device_info.is_some() || node.is_some_and(has_agent));
    let knows_network = !pod.has_ended() && device_info.is_some();
    for trouble in announced(facts).into_iter().chain(unhealthy_in_status(pod)) {
        let is_outdated =
            if trouble.severity == Severity::Network { knows_network } else { knows_unfit };
        match present.iter_mut().find(|known| known.chip == trouble.chip) {
            // Without the ConfigMap, the severity was only judged from the fault's level.
            Some(known) if knows_unfit && device_info.is_none() => {
                known.severity = trouble.severity.max(Severity::Withheld);
            }
            None if !is_outdated => present.push(trouble),
            _ => {}
        }
    }
    present.retain(|trouble| {
        !pod.has_ended() || (pod.phase() == "Failed" && trouble.severity != Severity::Withheld)
    });
    present.into_iter().map(|trouble| finding(trouble, facts, pod, node_name)).collect()
}

fn finding(
    Trouble { chip, severity, why }: Trouble,
    facts: &Facts,
    pod: &Subject,
    node: &str,
) -> Finding {
    let tense = if pod.has_ended() { "was" } else { "is" };
    let (cause, state, next) = match severity {
        Severity::Faulty if pod.has_ended() => {
            (Cause::ChipFaulty, "faulty", "Run the job again. No new pod gets a faulty chip.".to_owned())
        }
        Severity::Faulty => (
            Cause::ChipFaulty,
            "faulty",
            eviction::advice(facts, pod).unwrap_or_else(|| {
                format!("{} Kubernetes does not move it, and until it ends it still counts against the node.", eviction::MOVE_BY_HAND)
            }),
        ),
        Severity::Withheld if eviction::evicted(facts).is_some() => {
            (Cause::ChipWithheld, "closed to new pods", eviction::LEAVING.to_owned())
        }
        Severity::Withheld => (
            Cause::ChipWithheld,
            "closed to new pods",
            format!("This pod may run on. {} if it has stalled.", ask_for("status", node)),
        ),
        Severity::Network => (
            Cause::ChipNetwork,
            "cut off from its network",
            "A job on one node is not affected. One that spans nodes can hang: run it again elsewhere, and tell an administrator.".to_owned(),
        ),
    };
    Finding::new(cause, format!("Its chip {chip} {tense} {state}: {why}."), next).on([node])
}
