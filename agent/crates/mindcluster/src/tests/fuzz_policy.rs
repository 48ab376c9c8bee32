//! The vendor's policy documents.

use std::time::Duration;

use npu_agent_fuzz::{json, run, text};
use npu_agent_model::{HOUR, Level, Policy};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::policy_documents::*;

const YAML: &str = "enabled: true\nseparate:\n  fault_window_hours: 24\n  fault_threshold: 3\n\
                    release:\n  fault_free_hours: 48\n";

fn sample(name: &str) -> Value {
    match name {
        LEVELS => json!({
            "NotHandleFaultCodes": ["80E00209"],
            "SeparateNPUCodes": ["80E18402", "0x80e01801"],
            "PreSeparateNPUNetworkCodes": ["81078603"],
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
        REPEAT_OFFENDERS => serde_saphyr::from_str(YAML).unwrap(),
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
}

#[test]
fn a_document_gives_sane_rules_however_it_was_saved_or_a_short_message() {
    let each = DOCUMENTS
        .iter()
        .enumerate()
        .map(|(index, document)| (Just(index), json(vec![sample(document.name)])).boxed());
    let yaml = DOCUMENTS.iter().position(|document| document.name == REPEAT_OFFENDERS).unwrap();
    let documents = prop::strategy::Union::new(each.chain([(Just(yaml), text(&[YAML])).boxed()]));
    let mut empty = Policy::default();
    empty.levels.clear();
    empty.frequency.clear();
    run(1000, documents, |(index, text)| {
        let read = |text: &str| {
            let mut policy = empty.clone();
            DOCUMENTS[index].apply(text, &mut policy).map(|_| policy)
        };
        let result = read(&text);
        if !text.contains(['\r', '\u{feff}']) {
            let from_windows = read(&format!("\u{feff}{}", text.replace('\n', "\r\n")));
            assert!(from_windows.as_ref().ok() == result.as_ref().ok(), "{:?}", from_windows.err());
        }
        match &result {
            Ok(policy) => check_ranges(policy),
            Err(why) => assert!((1..2000).contains(&why.to_string().chars().count()), "{why}"),
        }
        result.is_ok()
    });
}
