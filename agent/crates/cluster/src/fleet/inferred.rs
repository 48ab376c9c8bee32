//! Works out a summary for a node that has none: one under the vendor's plugin or an older agent.

use npu_agent_model::{CORE_RESOURCE, Impact};

use super::ids::{chips_of, is_vnpu_resource};
use super::node::{Counts, NodeFacts};
use super::report::Report;
use crate::summary::{Reason, Resource, Summary};

/// Also returns the report, unless the node's other objects show that it is out of date.
pub fn summary(node: &NodeFacts, report: Option<Report>) -> (Summary, Option<Report>) {
    let explained = condition_reasons(node);
    let chips = count_chips(node, report.as_ref(), explained.len());
    // An agent whose `mindcluster` setting has been turned off leaves its ConfigMap behind.
    let report = report
        .filter(|report| node.healthy_label.is_none_or(|fit| fit + report.unfit().len() == chips));

    let mut summary = Summary { driver: node.driver.clone(), ..Summary::default() };
    if chips > 0 {
        summary.resources.push(resource(node, report.as_ref(), chips));
    }
    if let Some(report) = &report {
        summary.faulty.clone_from(&report.faulty);
        summary.separated.clone_from(&report.separated);
        summary.held.clone_from(&report.held);
        summary.network_unhealthy.clone_from(&report.network_unhealthy);
    }
    let reported = report.as_ref().map(Report::unfit).unwrap_or_default();
    for (chip, mut reason) in explained {
        if !reported.contains(&chip) {
            add_to_lists(&mut summary, &chip, &reason);
        }
        let mut timed = report.iter().flat_map(|report| &report.reasons);
        let same = timed.find(|other| other.code == reason.code && other.chips.contains(&chip));
        reason.since = same.and_then(|same| same.since);
        summary.add_reason(&chip, reason);
    }
    (summary, report)
}

fn add_to_lists(summary: &mut Summary, chip: &str, reason: &Reason) {
    let evicts = reason.known_level().is_some_and(|level| level.impact() == Impact::Evict);
    if evicts || reason.kind == "lost" {
        summary.faulty.push(chip.to_owned());
    } else {
        summary.held.push(chip.to_owned());
    }
    if reason.kind == "separation" {
        summary.separated.push(chip.to_owned());
    }
}

/// The ids that stand for whole chips or for shares.
fn chip_ids(counts: &Counts) -> usize {
    let of_chips = |resource: &str| resource != CORE_RESOURCE && !is_vnpu_resource(resource);
    counts.iter().filter(|(resource, _)| of_chips(resource)).map(|(_, ids)| ids).sum()
}

fn count_chips(node: &NodeFacts, report: Option<&Report>, explained: usize) -> usize {
    if node.described_chips > 0 {
        return node.described_chips;
    }
    if let Some(fit) = node.healthy_label {
        return fit + explained;
    }
    let cores = node.capacity.get(CORE_RESOURCE).copied().unwrap_or(0);
    if let Some(chips @ 1..) = node.cores_per_chip.and_then(|each| cores.checked_div(each)) {
        return chips;
    }
    let ids = chip_ids(&node.capacity);
    let counted = match report {
        Some(Report { shares: Some(shares), .. }) => ids / shares,
        Some(report) => ids + report.divided_chips,
        None => ids,
    };
    let named = report.map(|report| chips_of(report.free.iter().chain(&report.unfit())).len());
    counted.max(named.unwrap_or(0))
}

fn resource(node: &NodeFacts, report: Option<&Report>, chips: usize) -> Resource {
    let has_whole_ids = chip_ids(&node.capacity) == chips;
    let is_divided = node.has_capacity() && !has_whole_ids;
    let fit = match (node.healthy_label, report) {
        (Some(fit), _) => fit,
        (None, Some(report)) => chips.saturating_sub(report.unfit().len()),
        (None, None) => {
            let [all, offered] =
                [&node.capacity, &node.allocatable].map(|ids| ids.values().sum::<usize>());
            (chips * offered).checked_div(all).unwrap_or(0)
        }
    };
    let free = report.filter(|_| !is_divided).map(|report| {
        let unfit = report.unfit();
        report.free.iter().filter(|chip| !unfit.contains(chip)).count()
    });
    let mut resource = Resource {
        name: node.family.clone().unwrap_or_default(),
        model: node.model.clone(),
        chips,
        fit,
        free,
        // Under mixed insert the ids are spread over several resources, so they are compared here.
        whole: false,
    };
    let limit = match node.healthy_label {
        _ if has_whole_ids => chip_ids(&node.allocatable),
        // The vendor's plugin has no readiness probe, and no mode that does without ids.
        None if !node.offers_ids() => 0,
        _ => chips,
    };
    resource.limit_fit(limit.min(chips));
    resource
}

/// Each unfit chip and its worst reason, from a message such as
/// `Ascend910-1: fault 80E0020B (SeparateNPU): too hot; Ascend910-2: cordon: for a test`.
fn condition_reasons(node: &NodeFacts) -> Vec<(String, Reason)> {
    let unfit = node.condition.as_ref().filter(|condition| condition.status == "False");
    let message = unfit.and_then(|condition| condition.message.as_deref()).unwrap_or_default();
    let mut reasons: Vec<(String, Reason)> = Vec::new();
    for part in message.split("; ") {
        match (chip_and_reason(part), reasons.last_mut()) {
            (Some(entry), _) => reasons.push(entry),
            (None, Some((_, last))) => last.meaning += &format!("; {part}"),
            (None, None) => {}
        }
    }
    reasons
}

fn chip_and_reason(text: &str) -> Option<(String, Reason)> {
    let (chip, rest) = text.split_once(": ")?;
    let (what, meaning) = rest.split_once(": ")?;
    if chip.contains(' ') || !chip.contains('-') {
        return None;
    }
    let mut words = what.split(' ').map(|word| word.trim_matches(['(', ')']).to_owned());
    let reason = Reason {
        kind: words.next()?,
        code: words.next(),
        level: words.next(),
        meaning: meaning.to_owned(),
        ..Reason::default()
    };
    Some((chip.to_owned(), reason))
}
