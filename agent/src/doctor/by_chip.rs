//! Merges the findings that several chips have in common.

use std::collections::BTreeMap;

use npu_agent_model::BackendKind;
use npu_agent_probe::survey::{Survey, SurveyedChip};

use super::report::Finding;

/// Checks each chip, and gives each distinct finding once, with the chips that it applies to. The
/// worst comes first.
pub fn by_chip(survey: &Survey, check: impl Fn(&SurveyedChip) -> Vec<Finding>) -> Vec<Finding> {
    let mut chips_by_finding = BTreeMap::<_, Vec<String>>::new();
    // Commands always accept a bare number for an Ascend chip, but not for other devices.
    let by_number = survey.driver == BackendKind::Ascend;
    for chip in &survey.chips {
        let name =
            if by_number { chip.device.physical.to_string() } else { chip.device.id.to_string() };
        for Finding { status, seen, cures } in check(chip) {
            chips_by_finding.entry((status, seen, cures)).or_default().push(name.clone());
        }
    }
    let mut findings = Vec::new();
    for ((status, seen, cures), mut names) in chips_by_finding.into_iter().rev() {
        names.dedup();
        let subject = match names.len() {
            1 => format!("chip {}", names[0]),
            count if count == survey.chips.len() => "all chips".to_owned(),
            _ => format!("chips {}", names.join(",")),
        };
        let seen = seen.iter().map(|line| format!("{subject}: {line}")).collect();
        findings.push(Finding { status, seen, cures });
    }
    findings
}
