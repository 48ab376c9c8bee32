//! Which of the driver's calls answered, failed or hung.

use std::collections::BTreeMap;

use npu_agent_probe::survey::{Failure, Survey, SurveyedChip};
use npu_hal::{ErrorKind, Health};

use super::advice::Advice;
use super::by_chip::by_chip;
use super::driver::NOT_OPEN;
use super::report::Finding;
use crate::config::Settings;

pub fn check(survey: &Survey, _: &Settings) -> Finding {
    let Some(discovery) = &survey.discovery else { return Finding::skipped(NOT_OPEN) };
    if survey.chips.is_empty() {
        return Finding::skipped(NOT_OPEN);
    }
    let advice = Advice::of(survey.driver);
    let cure_for_silence = match survey.failure {
        Some(Failure::Crashed(_)) => advice.crashed,
        _ => advice.stuck,
    };
    let mut findings = by_chip(survey, |chip| check_chip(chip, advice, cure_for_silence));
    if let Some(error) = &discovery.no_events {
        let seen = format!("{error}; faults are found by polling alone");
        findings.push(warn_if_supported(
            error.kind,
            seen,
            "Run privileged, with a current driver.",
        ));
    }
    Finding::combine(findings).unwrap_or_else(|| Finding::skipped(NOT_OPEN))
}

fn warn_if_supported(kind: ErrorKind, seen: String, cure: &str) -> Finding {
    if kind == ErrorKind::Unsupported { Finding::pass(seen) } else { Finding::warn(seen, cure) }
}

fn check_chip(chip: &SurveyedChip, advice: &Advice, cure_for_silence: &str) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut answered = Vec::new();
    match &chip.health {
        None => findings.push(Finding::fail("no answer to the health call", cure_for_silence)),
        Some(Err(error) | Ok(Health::Present { codes: Err(error), .. })) => {
            findings.push(Finding::fail(error.to_string(), advice.failing));
        }
        Some(Ok(_)) => answered.push("health"),
    }
    if let Some(why) = &chip.controller_silent {
        let seen = format!("the MCU does not answer, so its own faults are not seen: {why}");
        findings.push(Finding::warn(seen, advice.failing));
    }
    // By message, so that each is listed once.
    let mut errors = BTreeMap::new();
    for (group, sample) in &chip.samples {
        for error in sample.errors.iter().chain(&sample.refused) {
            errors.insert(error.to_string(), error.kind);
        }
        if !sample.values.is_empty() || !sample.details.is_empty() || sample.processes.is_some() {
            answered.push(group.name());
        }
    }
    if !answered.is_empty() {
        findings.push(Finding::pass(format!("answered {}", answered.join(", "))));
    }
    for (message, kind) in errors {
        findings.push(warn_if_supported(kind, message, advice.failing));
    }
    if !chip.unanswered.is_empty() {
        let groups: Vec<_> = chip.unanswered.iter().map(|group| group.name()).collect();
        let seen = format!("no answer to the readings of {}", groups.join(", "));
        findings.push(Finding::warn(seen, cure_for_silence));
    }
    findings
}
