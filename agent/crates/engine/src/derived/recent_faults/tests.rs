use std::sync::Arc;

use npu_agent_model::{ContainerRef, EndCondition, Level, Reason, Source, Timestamp};
use npu_hal::{Device, FaultCode};

use super::*;

fn fault(code: u64) -> Cause {
    Cause::Fault { code: FaultCode(code), level: Level::Restart, meaning: String::new() }
}

/// Each pod is written as `namespace/name`.
fn chip(id: &str, causes: &[Cause], pods: &[&str]) -> ChipView {
    let mut device = Device::default();
    device.id = DeviceId(id.to_owned());
    let reasons = causes.iter().map(|cause| Reason {
        cause: cause.clone(),
        impact: Impact::Evict,
        since: Timestamp::default(),
        end_condition: EndCondition::Clears,
    });
    let holders = pods.iter().map(|pod| {
        let (namespace, pod) = pod.split_once('/').unwrap();
        ContainerRef { namespace: namespace.into(), pod: pod.into(), container: "main".into() }
    });
    ChipView {
        device: Arc::new(device),
        reasons: reasons.collect(),
        holders: holders.collect(),
        ..ChipView::default()
    }
}

/// Returns each entry as its chip, code, pod and count of pods.
fn record(faults: &mut RecentFaults, seconds: u64, chips: Vec<ChipView>) -> Vec<String> {
    let now = Moment::default() + Duration::from_secs(seconds);
    faults.expire(now);
    faults.record(&Snapshot { chips, ..Snapshot::default() }, &Policy::default(), now);
    let brief = |it: &RecentFault| format!("{} {} {} {}", it.chip, it.code, it.pod, it.pod_count);
    faults.0.iter().map(brief).collect()
}

#[test]
fn an_entry_outlasts_its_fault_by_five_minutes() {
    let mut faults = RecentFaults::default();
    let faulty = || vec![chip("c0", &[Cause::Lost], &["a/job"])];
    record(&mut faults, 0, faulty());
    record(&mut faults, 200, faulty());
    assert_eq!(record(&mut faults, 499, Vec::new()), ["c0 lost a/job 1"]);
    assert_eq!(record(&mut faults, 500, Vec::new()), [""; 0]);
}

#[test]
fn a_shared_chip_has_one_entry_for_each_namespace_while_pods_leave_and_codes_are_added() {
    let mut faults = RecentFaults::default();
    let expected = ["c0 lost a/one 2", "c0 lost b/three 1"];
    let full = chip("c0", &[Cause::Lost], &["a/two", "b/three", "a/one"]);
    assert_eq!(record(&mut faults, 0, vec![full]), expected);
    let later = chip("c0", &[fault(1), Cause::Lost], &["a/two"]);
    assert_eq!(record(&mut faults, 1, vec![later]), expected);
}

#[test]
fn a_nodes_alarm_has_one_entry_for_all_chips() {
    let alarm = [Cause::NodeAlarm {
        source: Source::Host,
        code: "X".into(),
        level: Level::Separate,
        meaning: String::new(),
    }];
    let chips = vec![chip("c0", &alarm, &["a/one"]), chip("c1", &alarm, &["a/two"])];
    assert_eq!(record(&mut RecentFaults::default(), 0, chips), ["c0 X a/one 2"]);
}

#[test]
fn a_storm_on_an_empty_chip_is_bounded_and_leaves_room_for_a_pod() {
    let mut faults = RecentFaults::default();
    for code in 0..100 {
        record(&mut faults, 0, vec![chip("c0", &[fault(code)], &[])]);
    }
    let entries = record(&mut faults, 1, vec![chip("c0", &[Cause::Lost], &["a/job"])]);
    assert_eq!(entries[MAX_PER_CHIP..], ["c0 lost a/job 1"]);
}
