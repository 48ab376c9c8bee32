//! Which chips a driver lists, and their health.

use std::collections::BTreeMap;

use npu_agent_engine::policy::Sources;
use npu_agent_model::{Impact, Policy};
use npu_agent_probe::RequestedModes;
use npu_agent_probe::survey::{Survey, SurveyedChip};
use npu_hal::{Health, Severity};

use super::advice::Advice;
use super::by_chip::by_chip;
use super::driver::NOT_OPEN;
use super::report::Finding;
use crate::config::Settings;

pub fn check(survey: &Survey, settings: &Settings) -> Finding {
    let advice = Advice::of(survey.driver);
    let Some(discovery) = &survey.discovery else { return Finding::skipped(NOT_OPEN) };
    let mut finding = count_by_kind(survey)
        .unwrap_or_else(|| Finding::fail("no chip says what it is", advice.absent));
    let requested = RequestedModes::of(survey.driver, &settings.driver_config());
    let mut described = survey.chips.iter().filter(|chip| chip.described);
    if let Some(conflict) = described.find_map(|chip| requested.conflict(&chip.device)) {
        finding = finding.and(Finding::fail(conflict, "Turn that setting off on this node."));
    }
    if discovery.unnamed() > 0 {
        let seen = format!("counted by the driver, but not up: {}", discovery.unnamed());
        finding = finding.and(Finding::fail(seen, advice.absent));
    }
    if discovery.unidentified > 0 {
        let seen =
            format!("listed, but with no answer to who they are: {}", discovery.unidentified);
        finding = finding.and(Finding::fail(seen, advice.stuck));
    }
    let policy = Sources::load(settings.policy_config(), BTreeMap::new()).policy();
    let health = by_chip(survey, |chip| check_health(chip, &policy, advice));
    health.into_iter().fold(finding, Finding::and)
}

/// A line for each kind of chip or vNPU, or `None` if there are no chips.
fn count_by_kind(survey: &Survey) -> Option<Finding> {
    let mut counts = BTreeMap::<_, usize>::new();
    for chip in &survey.chips {
        let name = &chip.device.identity.name;
        if chip.partitions.is_empty() {
            *counts.entry((name.clone(), &chip.device.resource)).or_default() += 1;
        }
        for partition in &chip.partitions {
            *counts.entry((format!("vNPU of {name}"), &partition.resource)).or_default() += 1;
        }
    }
    Finding::combine(
        counts.iter().map(|((name, resource), count)| {
            Finding::pass(format!("{count} x {name} as {resource}"))
        }),
    )
}

fn check_health(chip: &SurveyedChip, policy: &Policy, advice: &Advice) -> Vec<Finding> {
    let (alarm, codes) = match &chip.health {
        Some(Ok(Health::Present { alarm, codes })) => {
            (*alarm, codes.as_deref().unwrap_or_default())
        }
        Some(Ok(Health::Gone)) => {
            return vec![Finding::fail("booting, resetting or off the bus", advice.absent)];
        }
        _ => return vec![Finding::fail("health unknown", "Mend `driver-calls` first.")],
    };
    let is_major = alarm >= Some(Severity::Major);
    let mut findings = Vec::new();
    for &code in codes {
        let withholds = match policy.level(code) {
            Some(level) => policy.impact(code, level) > Impact::Report,
            None => is_major,
        };
        let meaning =
            policy.best_meaning(code, chip.fault_texts.get(&code).map_or("", String::as_str));
        findings.push(Finding::fail_or_warn(
            withholds,
            format!("fault {code}, {}", meaning.unwrap_or("of unknown meaning")),
            format!("`npu-agent explain {code}` says what ends it."),
        ));
    }
    if let Some(alarm) = alarm
        && codes.is_empty()
    {
        let seen = format!("{alarm:?} alarm with no fault code");
        findings.push(Finding::fail_or_warn(is_major, seen, advice.alarm));
    }
    if chip.described && chip.device.identity.board.is_none() {
        findings.push(Finding::warn(
            "unknown board, so no interconnect is assumed and it is never reset",
            "Send us the output of `npu-agent mock record`.",
        ));
    }
    findings
}
