//! The driver library, the chips, and what each call gave.

use std::collections::BTreeMap;

use npu_hal::{Error, ErrorKind, Health, Severity};

use super::Finding;
use super::report::Status;
use crate::config::{BackendChoice, Settings};
use npu_agent_model::{BackendKind, Impact, Policy};
use npu_agent_engine::policy::Sources;
use npu_agent_probe::RequestedModes;
use npu_agent_probe::survey::{Failure, Survey, SurveyedChip};

const NOT_OPEN: &str = "the driver has listed no chips";

pub type DriverCheck = fn(&Survey, &Settings) -> Finding;

/// How to judge one driver's opening, and the cure for each of its troubles.
pub struct Advice {
    pub opening: DriverCheck,
    pub stuck: &'static str,
    pub crashed: &'static str,
    pub absent: &'static str,
    pub failing: &'static str,
    pub alarm: &'static str,
}

const ASCEND: Advice = Advice {
    opening: library,
    stuck: "See whether `npu-smi info` hangs too, and read `dmesg`. Reset the chip, or drain and reboot the node. If the driver is only slow, raise answer-timeout.",
    crashed: "Reinstall a driver that matches the firmware. If `npu-smi info` works, send a bug report with this output.",
    absent: "Wait if the node has just booted. Otherwise look for the chip in `lspci -d 19e5:` and `dmesg`, then drain and power-cycle the node.",
    failing: "Compare with `npu-smi info`, read `dmesg`, and check that driver and firmware versions match.",
    alarm: "Read `npu-smi info -t health` for the chip.",
};

pub fn advice(driver: BackendKind) -> &'static Advice {
    match driver {
        BackendKind::Ascend => &ASCEND,
        _ => &super::pci::ADVICE,
    }
}

fn library(survey: &Survey, settings: &Settings) -> Finding {
    match (&survey.roster, &survey.failure) {
        (_, Some(Failure::Crashed(how))) => Finding::fail(how, ASCEND.crashed),
        (Some(roster), _) => {
            let version = roster.listing.driver_version.as_deref().unwrap_or("unknown");
            let what = if settings.backend == BackendChoice::Mock { "mock" } else { "library" };
            Finding::pass(format!("the {what} loads and starts; version {version}"))
        }
        (None, Some(Failure::Unavailable(why))) if settings.backend == BackendChoice::Mock => {
            Finding::fail(why, "Run `npu-agent mock create`, or set mock-dir.")
        }
        (None, Some(Failure::Unavailable(why))) => {
            let seen = why.split("; ").map(str::to_owned).collect();
            Finding { seen, ..Finding::fail(why, cure_for_opening(why)) }
        }
        (None, _) => {
            Finding::fail("no answer to loading, dcmi_init or the listing of chips", ASCEND.stuck)
        }
    }
}

fn cure_for_opening(why: &str) -> String {
    // The loader says "LIBRARY: DEPENDENCY: cannot open ..." where the library itself is there.
    let dependency = why.split("; ").find_map(|attempt| {
        let (_, name) = attempt.split_once(": cannot open shared object")?.0.rsplit_once(": ")?;
        Some(name)
    });
    if let Some(name) = dependency {
        return format!(
            "The library needs {name}. Reinstall the driver, or add that file's folder to LD_LIBRARY_PATH."
        );
    }
    let cures = [
        ("CAP_SYS_ADMIN", "Mend `privileges` first."),
        ("GLIBC_", "The library needs a newer glibc: build the image on a newer base."),
        (
            "cannot load",
            "Install the Ascend driver for this architecture. In a pod, mount the host's / and set host-root; for an unusual place, set driver-library.",
        ),
        (
            "(-8020)",
            "Another container holds the chips. Give the agent's container `privileged: true`.",
        ),
        ("no answer", "Look for a dead mount under host-root: `findmnt`, `dmesg`."),
    ];
    let known = cures.iter().find(|(sign, _)| why.contains(sign)).map(|(_, cure)| *cure);
    known.unwrap_or("Check that /dev/davinci_manager exists and `npu-smi info` works on the host. After a kernel upgrade, reinstall the driver.").to_owned()
}

pub fn chips(survey: &Survey, settings: &Settings) -> Finding {
    let cures = advice(survey.driver);
    let Some(roster) = &survey.roster else { return Finding::skipped(NOT_OPEN) };
    let mut kinds = BTreeMap::<_, usize>::new();
    for chip in &survey.chips {
        let name = &chip.device.identity.name;
        if chip.partitions.is_empty() {
            *kinds.entry((name.clone(), &chip.device.resource)).or_default() += 1;
        }
        for partition in &chip.partitions {
            *kinds.entry((format!("vNPU of {name}"), &partition.resource)).or_default() += 1;
        }
    }
    let listed = kinds
        .iter()
        .map(|((name, resource), count)| Finding::pass(format!("{count} x {name} as {resource}")))
        .reduce(Finding::and);
    let mut finding =
        listed.unwrap_or_else(|| Finding::fail("no chip says what it is", cures.absent));
    let (wanted, mut described) =
        (RequestedModes::of(survey.driver, settings), survey.chips.iter().filter(|it| it.described));
    if let Some(conflict) = described.find_map(|chip| wanted.conflict(&chip.device)) {
        finding = finding.and(Finding::fail(conflict, "Turn that setting off on this node."));
    }
    if roster.unnamed() > 0 {
        let seen = format!("counted by the driver, but not up: {}", roster.unnamed());
        finding = finding.and(Finding::fail(seen, cures.absent));
    }
    if roster.unidentified > 0 {
        let seen = format!("listed, but with no answer to who they are: {}", roster.unidentified);
        finding = finding.and(Finding::fail(seen, cures.stuck));
    }
    let policy = Sources::load(settings, BTreeMap::new()).policy();
    by_chip(survey, |chip| condition(chip, &policy, cures)).fold(finding, Finding::and)
}

fn condition(chip: &SurveyedChip, policy: &Policy, cures: &Advice) -> Vec<Finding> {
    let (alarm, codes) = match &chip.health {
        Some(Ok(Health::Present { alarm, codes })) => {
            (*alarm, codes.as_deref().unwrap_or_default())
        }
        Some(Ok(Health::Gone)) => {
            return vec![Finding::fail("booting, resetting or off the bus", cures.absent)];
        }
        _ => return vec![Finding::fail("health unknown", "Mend `driver-calls` first.")],
    };
    let grave = alarm >= Some(Severity::Major);
    let graded = |serious, seen: String, cure: String| {
        if serious { Finding::fail(seen, cure) } else { Finding::warn(seen, cure) }
    };
    let faults = codes.iter().map(|&code| {
        let serious =
            policy.level(code).map_or(grave, |it| policy.impact(code, it) > Impact::Report);
        let meaning = policy.meaning(code).or(chip.fault_texts.get(&code).map(String::as_str));
        graded(
            serious,
            format!("fault {code}, {}", meaning.unwrap_or("of unknown meaning")),
            format!("`npu-agent explain {code}` says what ends it."),
        )
    });
    let mut findings: Vec<_> = faults.collect();
    if let Some(alarm) = alarm.filter(|_| codes.is_empty()) {
        let cure = cures.alarm.to_owned();
        findings.push(graded(grave, format!("{alarm:?} alarm with no fault code"), cure));
    }
    if chip.described && chip.device.identity.board.is_none() {
        findings.push(Finding::warn(
            "unknown board, so no wiring is assumed and it is never reset",
            "Send us the output of `npu-agent mock record`.",
        ));
    }
    findings
}

pub fn calls(survey: &Survey, _: &Settings) -> Finding {
    let cures = advice(survey.driver);
    let Some(roster) = survey.roster.as_ref().filter(|_| !survey.chips.is_empty()) else {
        return Finding::skipped(NOT_OPEN);
    };
    let no_events = roster.no_events.iter().map(|why| {
        let seen = format!("{why}; faults are found by polling alone");
        if why.kind == ErrorKind::Unsupported {
            Finding::pass(seen)
        } else {
            Finding::warn(seen, "Run privileged, with a current driver.")
        }
    });
    let cure = if matches!(survey.failure, Some(Failure::Crashed(_))) {
        cures.crashed
    } else {
        cures.stuck
    };
    let findings = by_chip(survey, |chip| results(chip, cures, cure)).chain(no_events);
    findings.reduce(Finding::and).unwrap_or_else(|| Finding::skipped(NOT_OPEN))
}

fn results(chip: &SurveyedChip, cures: &Advice, cure_for_silence: &str) -> Vec<Finding> {
    let (mut findings, mut answered) = (Vec::new(), Vec::new());
    match &chip.health {
        None => findings.push(Finding::fail("no answer to the health call", cure_for_silence)),
        Some(Err(error) | Ok(Health::Present { codes: Err(error), .. })) => {
            findings.push(Finding::fail(error.to_string(), cures.failing));
        }
        Some(Ok(_)) => answered.push("health"),
    }
    if let Some(why) = &chip.controller_silent {
        let seen = format!("the MCU does not answer, so its own faults are not seen: {why}");
        findings.push(Finding::warn(seen, cures.failing));
    }
    let mut troubles = BTreeMap::<String, &Error>::new();
    for (group, sample) in &chip.samples {
        troubles.extend(sample.errors.iter().chain(&sample.refused).map(|it| (it.to_string(), it)));
        if !(sample.values.is_empty() && sample.details.is_empty() && sample.processes.is_none()) {
            answered.push(group.name());
        }
    }
    if !answered.is_empty() {
        findings.push(Finding::pass(format!("answered {}", answered.join(", "))));
    }
    findings.extend(troubles.into_iter().map(|(seen, error)| match error.kind {
        ErrorKind::Unsupported => Finding::pass(seen),
        _ => Finding::warn(seen, cures.failing),
    }));
    if !chip.unanswered.is_empty() {
        let groups: Vec<_> = chip.unanswered.iter().map(|group| group.name()).collect();
        let seen = format!("no answer to the readings of {}", groups.join(", "));
        findings.push(Finding::warn(seen, cure_for_silence));
    }
    findings
}

/// Says each thing once, with the chips that it is true of. The worst comes first.
fn by_chip(
    survey: &Survey,
    judge: impl Fn(&SurveyedChip) -> Vec<Finding>,
) -> impl Iterator<Item = Finding> {
    let mut shared = BTreeMap::<(Status, Vec<String>, Vec<String>), Vec<String>>::new();
    // Only the first driver's chips always go by number.
    let numbered = survey.driver == BackendKind::default();
    for chip in &survey.chips {
        let name =
            if numbered { chip.device.physical.to_string() } else { chip.device.id.to_string() };
        for Finding { status, seen, cures } in judge(chip) {
            shared.entry((status, seen, cures)).or_default().push(name.clone());
        }
    }
    shared.into_iter().rev().map(|((status, seen, cures), mut numbers)| {
        numbers.dedup();
        let who = match numbers.len() {
            1 => format!("chip {}", numbers[0]),
            count if count == survey.chips.len() => "all chips".to_owned(),
            _ => format!("chips {}", numbers.join(",")),
        };
        Finding { status, seen: seen.iter().map(|line| format!("{who}: {line}")).collect(), cures }
    })
}
