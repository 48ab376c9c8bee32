//! Fuzzes the vendor's policy documents, and the `policy` section of the settings file.

use std::sync::LazyLock;
use std::time::Duration;

use npu_agent_document::{Warnings, YamlSection};
use npu_agent_fuzz::{choose, join, json, lossy, run, target, text};
use npu_agent_mindcluster::policy_documents::*;
use npu_agent_model::{HOUR, Level, Policy};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{PolicyOverrides, SECTION};

const YAML: &str = "enabled: true\nseparate:\n  fault_window_hours: 24\n  fault_threshold: 3\n\
                    release:\n  fault_free_hours: 48\n";
const SETTINGS: &str = "\
volcano: true
policy:
  levels:
    80E01801: SeparateNPU
    '0x81078603': PreSeparateNPU  # a comment
  repeat-offenders:
    {enabled: true, fault-window-hours: 24, fault-threshold: 3, fault-free-hours: -1}
  hang-detection: false
  withhold: [optics]
";
const DEGRADATION: &str = "\
policy:
  degradation:
    throttled: {after: 5m, clock-percent: 90, load-percent: 50, hot-celsius: 95, idle-hold: 1h}
    memory-wear: {enabled: false, retired-pages: 8, replace-pages: 64, replace-rows: 4}
    link-degraded: &errors {readings: 3, window: 10m}
    link-flapping: {drops: 3, window: 1m 30s}
    pcie-degraded: {<<: [*errors], errors: 100}
    optics: {min-dbm: -7.5, max-dbm: 4, min-snr-db: 18, max-spread-db: 3}
";

fn sample(name: &str) -> Value {
    match name {
        LEVELS => json!({
            "NotHandleFaultCodes": ["80E00209"],
            "SeparateNPUCodes": ["80E18402", "0x80e01801"],
            "PreSeparateNPUNetworkCodes": ["81078603"],
            "SeparateNPUNetworkCodes": ["Disconnected"],
        }),
        RULES => json!({
            "FaultFrequency": [{
                "EventId": ["80E01801"], "TimeWindow": 86400, "Times": 2,
                "FaultHandling": "ManuallySeparateNPU", "ReleaseTimeWindow": 3600,
            }],
            "FaultDuration": [{
                "EventId": ["81078603"], "FaultTimeout": 20, "RecoverTimeout": 60,
                "FaultHandling": "PreSeparateNPU",
            }],
        }),
        REPEAT_OFFENDERS => json!({
            "enabled": true,
            "separate": {"fault_window_hours": 24, "fault_threshold": 3},
            "release": {"fault_free_hours": 48},
        }),
        SWITCH_LEVELS => json!({
            "NotHandleFaultCodes": ["[0x00f1fef5,155912,npu,na]"],
            "SeparateFaultCodes": ["[0x00f103b0,na,L2,na]"],
        }),
        HOST_LEVELS => json!({"FaultTypeCode": {
            "PreSeparateFaultCodes": ["2C000031"], "SeparateFaultCodes": ["03000009"],
        }}),
        NIC_MAPPING => json!({"npuNics": [{"npuId": 0, "nicNames": ["eth0", "eth1"]}]}),
        _ => json!({"HangDetection": {"Enabled": true, "Threshold": {
            "AICoreUtilization": 5, "HbmMemoryDelta": 0, "TrafficDelta": 100, "DetectDuration": 5,
        }}}),
    }
}

/// Outside these ranges a rule would fire at once, or never release its chip.
fn check_ranges(policy: &Policy) {
    let minute = Duration::from_secs(60);
    assert!(policy.levels.values().all(|level| *level != Level::ManuallySeparate));
    for rule in policy.frequency.values() {
        assert!((1..=100).contains(&rule.times) && rule.window >= minute);
        assert!(
            rule.release.map_or(rule.level == Level::ManuallySeparate, |after| after >= minute)
        );
    }
    for rule in policy.duration.values() {
        assert!(rule.level != Level::ManuallySeparate && rule.recover <= 24 * HOUR);
    }
    if let Some(rule) = policy.repeat {
        assert!((1..=50).contains(&rule.threshold) && rule.window >= HOUR);
        assert!(rule.release.is_none_or(|after| after >= HOUR));
    }
    assert!(policy.hang.is_none_or(|rule| rule.rounds > 0 && rule.load_percent <= 100.0));
    let limits = &policy.degradation;
    assert!(limits.flaps.drops >= 2 && (1..=100).contains(&limits.throttle.clock_percent));
    for errors in [&limits.fabric_errors, &limits.network_errors, &limits.pcie_errors] {
        assert!(errors.readings > 0 && !errors.window.is_zero());
    }
    let (low, high) = (limits.optics.min_dbm, limits.optics.max_dbm);
    assert!(low.unwrap_or(f64::MIN) < high.unwrap_or(f64::MAX));
}

/// Errors and warnings go into `status`, the log and Events.
fn check_message(message: &str) {
    assert!((1..2000).contains(&message.chars().count()), "{message}");
    assert!(!message.contains(char::is_control), "{message:?}");
}

/// A policy without the long tables of the default one, which are slow to copy and compare.
static SMALL_POLICY: LazyLock<Policy> = LazyLock::new(|| Policy {
    levels: Default::default(),
    frequency: Default::default(),
    ..Policy::default()
});

/// Reads a file with `read`, and returns its policy if it is accepted.
fn check_file(
    text: &str,
    read: impl Fn(&str) -> Result<(Policy, Warnings), String>,
) -> Option<Policy> {
    let result = read(text);
    if !text.contains(['\r', '\u{feff}']) {
        let from_windows = read(&format!("\u{feff}{}", text.replace('\n', "\r\n")));
        let policies = [&result, &from_windows].map(|read| read.as_ref().ok().map(|read| &read.0));
        assert!(policies[0] == policies[1], "{:?}", [result.err(), from_windows.err()]);
    }
    let (policy, warnings) = result.inspect_err(|why| check_message(why)).ok()?;
    for warning in warnings.messages(usize::MAX) {
        check_message(&warning);
    }
    check_ranges(&policy);
    Some(policy)
}

fn check_document(document: &Document, text: &str) -> bool {
    let read = |text: &str| {
        let mut policy = SMALL_POLICY.clone();
        let warnings = document.apply(text, &mut policy).map_err(|why| why.to_string())?;
        Ok((policy, warnings))
    };
    let Some(checked) = check_file(text, read) else { return false };
    // A document is checked by one reader, and put in force by a more lenient one.
    let mut in_force = SMALL_POLICY.clone();
    document.apply_accepted(text, &mut in_force).unwrap();
    assert!(in_force == checked);
    true
}

fn check_settings(text: &str) -> bool {
    // Each line is in one of the two parts, and keeps its number.
    let YamlSection { section, rest } = YamlSection::split(text, SECTION);
    let rejoined = section.split_terminator('\n').zip(rest.split_terminator('\n'));
    assert!(rejoined.map(|(ours, other)| format!("{ours}{other}")).eq(text.lines()));

    let read = |text: &str| {
        let mut warnings = Warnings::default();
        let overrides =
            PolicyOverrides::parse(text, &mut warnings).map_err(|why| why.to_string())?;
        let mut policy = SMALL_POLICY.clone();
        overrides.apply(&mut policy);
        Ok((policy, warnings))
    };
    check_file(text, read).is_some()
}

#[test]
fn a_document_gives_sane_rules_however_it_was_saved_or_a_short_message() {
    let each = DOCUMENTS
        .iter()
        .enumerate()
        .map(|(index, document)| (Just(index), json(vec![sample(document.name)])).boxed());
    let yaml = DOCUMENTS.iter().position(|document| document.name == REPEAT_OFFENDERS).unwrap();
    let documents = prop::strategy::Union::new(each.chain([(Just(yaml), text(&[YAML])).boxed()]));
    run(1000, documents, |(index, text)| check_document(&DOCUMENTS[index], &text));
}

#[test]
fn a_time_of_exactly_two_to_the_64_seconds_is_refused() {
    assert!(!check_settings(&DEGRADATION.replace("5m", "18446744073709551615s 1000ms")));
}

#[test]
fn fuzz_target() {
    // The choice is an index into `DOCUMENTS`, or the one after its last for the settings file.
    let seed = |text: &str, index: usize| join(&[text.as_bytes(), &[index as u8]]);
    let mut seeds = vec![seed(SETTINGS, DOCUMENTS.len()), seed(DEGRADATION, DOCUMENTS.len())];
    for (index, document) in DOCUMENTS.iter().enumerate() {
        seeds.push(match document.name {
            REPEAT_OFFENDERS => seed(YAML, index),
            name => seed(&format!("{:#}", sample(name)), index),
        });
    }
    target(300, seeds, |[text, choices]| {
        match DOCUMENTS.get(choose(choices, 0, &Vec::from_iter(0..=DOCUMENTS.len()))) {
            Some(document) => check_document(document, &lossy(text)),
            None => check_settings(&lossy(text)),
        }
    });
}
