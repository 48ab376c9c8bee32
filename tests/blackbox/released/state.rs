//! Every value in a state file of the released build is read, and written back.

use std::fs;

use nix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

use super::facts::Facts;
use super::golden;
use crate::node::*;

/// The driver never opens, and neither kubelet nor the API server is there. With these flags
/// nothing times out either, so the agent has no cause to change what it has read.
const STANDSTILL: [&str; 7] = [
    "--driver-library=/dev/null",
    "--node-name=node",
    "--answer-timeout=1h",
    "--recovery-delay=1h",
    "--boot-timeout=1h",
    "--reset-idle=1h",
    "--poll-interval=10s",
];

/// These say when the file was written.
const CLOCKS: [&str; 3] = ["/moment", "/written/uptime_ms", "/written/unix_ms"];
/// A restarted agent has not watched the chips, so it starts the reset's present step again.
const RESET_TIMERS: [&str; 3] = [
    "/memory/repair/phase_since",
    "/memory/repair/waiting_since",
    "/memory/repair/phase/draining/doubt_since",
];

/// Each value with its place, such as `/memory/chips/0/record/cordon/note = "fan"`.
fn add_values(pointer: &str, value: &Value, facts: &mut Facts) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            for (key, field) in fields {
                add_values(&format!("{pointer}/{key}"), field, facts);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                add_values(&format!("{pointer}/{index}"), item, facts);
            }
        }
        _ => {
            facts.insert(format!("{pointer} = {value}"));
        }
    }
}

fn values(state: &Value) -> Facts {
    let mut facts = Facts::new();
    add_values("", state, &mut facts);
    facts
}

fn released(name: &str) -> Value {
    serde_json::from_str(&golden::read(&format!("state/{name}.json"))).unwrap()
}

/// Starts the agent on a state, as if that had just been written, and returns what it then writes.
async fn rewritten(state: &Value, flags: &[&str]) -> Value {
    let mut node = Node::bare(machine_file(SERVER));
    let uptime = std::time::Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).unwrap());
    let mut state = state.clone();
    state["written"]["uptime_ms"] = json!(uptime.as_millis());
    let file = node.path("state/state.json");
    fs::create_dir(node.path("state")).unwrap();
    fs::write(&file, state.to_string()).unwrap();
    // A stored policy document is used, and kept, only while its own file is bad.
    for document in state["policy"].as_object().unwrap().keys() {
        fs::write(node.path(document), "{").unwrap();
    }
    let rule = json!({"resource": "example.com/fpga", "vendor": "10ee", "device": "6a90", "nodes": ["drm/renderD*"]});
    fs::write(node.path("rules.yaml"), json!({"pci": [rule]}).to_string()).unwrap();
    node.start(&[&STANDSTILL, flags].concat());

    // The first write is only a copy of what was parsed. A command makes the agent build the state
    // again from what it has restored, and returns once that is on disk.
    let chip = state["memory"]["chips"][0]["device"]["id"].as_str().unwrap();
    node.status().await;
    node.succeed(&format!("cordon {chip}")).await;
    node.succeed(&format!("uncordon {chip}")).await;
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

/// Starts the agent on `state`, and demands that it writes all of `expected`.
async fn check(name: &str, flags: &[&str], state: &Value, mut expected: Value) {
    let written = rewritten(state, flags).await;
    let passed = written["moment"].as_i64().unwrap() - state["moment"].as_i64().unwrap();
    assert!((0..60_000).contains(&passed), "{name}: the clock has moved by {passed} ms");
    for pointer in CLOCKS.iter().chain(&RESET_TIMERS) {
        if let Some(time) = expected.pointer_mut(pointer) {
            *time = json!(written.pointer(pointer).and_then(Value::as_u64).expect(pointer));
        }
    }
    golden::assert_kept(name, &values(&expected), &values(&written));
}

async fn check_unchanged(name: &str, flags: &[&str]) {
    let state = released(name);
    check(name, flags, &state, state.clone()).await;
}

#[tokio::test]
async fn faults_counts_and_holds_are_written_back() {
    check_unchanged("910b", &["--auto-stowing=false"]).await;
    for name in ["910a", "rules", "processes", "unreachable", "failed-resets", "called-off-reset"] {
        check_unchanged(name, &[]).await;
    }
}

#[tokio::test]
async fn alarms_and_ports_are_written_back() {
    for name in ["a3", "950", "ports"] {
        check_unchanged(name, &[]).await;
    }
    check_unchanged("host-health", &["--host-health"]).await;
}

#[tokio::test]
async fn grants_leases_and_vnpus_are_written_back() {
    check_unchanged("volcano", &["--volcano"]).await;
    check_unchanged("static-vnpu", &[]).await;
    check_unchanged("dynamic-vnpu", &["--volcano", "--dynamic-vnpu"]).await;
    let shares = tempfile::tempdir().unwrap();
    let folder = format!("--soft-share-dir={}", shares.path().display());
    check_unchanged("soft-share", &["--volcano", "--share-count=100", &folder]).await;
    check_unchanged("dra", &["--dra", "--mindcluster=false", "--kubelet-root=kubelet"]).await;
}

#[tokio::test]
async fn a_pci_device_is_written_back() {
    check_unchanged("pci", &["--config=rules.yaml", "--backend=pci"]).await;
}

/// Gives `value` to every field of this name, and returns how many there are.
fn set_everywhere(state: &mut Value, name: &str, value: &Value) -> usize {
    match state {
        Value::Object(fields) if fields.contains_key(name) => {
            fields[name] = value.clone();
            1
        }
        Value::Object(fields) => {
            fields.values_mut().map(|field| set_everywhere(field, name, value)).sum()
        }
        Value::Array(items) => items.iter_mut().map(|item| set_everywhere(item, name, value)).sum(),
        _ => 0,
    }
}

/// In the recordings these fields are false, 0 or null, which an agent that ignored them would
/// write too.
#[tokio::test]
async fn fields_that_were_recorded_with_their_defaults_are_read() {
    let (yes, no, time) = (json!(true), json!(false), json!(1000));
    let cases: [(&str, &[(&str, &Value)]); 6] = [
        ("a3", &[("cleared", &time), ("excused", &yes), ("doubted", &yes)]),
        ("rules", &[("just_raised", &yes), ("echo", &yes), ("excused", &yes)]),
        ("ports", &[("failed_readings", &json!(2)), ("was_everywhere", &yes), ("evicts", &no)]),
        ("static-vnpu", &[("named_by_product", &yes), ("group", &json!(3))]),
        ("dynamic-vnpu", &[("making", &yes)]),
        ("950", &[("rack", &json!(7))]),
    ];
    for (name, fields) in cases {
        let mut state = released(name);
        for (field, value) in fields {
            assert!(set_everywhere(&mut state, field, value) > 0, "{name} has no {field}");
        }
        check(name, &[], &state, state.clone()).await;
    }
}

#[tokio::test]
async fn a_running_reset_is_taken_up_in_each_phase() {
    for phase in ["draining", "storing", "resetting", "booting", "checking"] {
        let name = format!("reset-{phase}");
        let state = released(&name);
        let mut expected = state.clone();
        let reset = &mut expected["memory"]["repair"];
        // The driver may have been called, so the agent goes on to check the chips.
        if phase != "draining" {
            reset["phase"] = json!({"checking": {"booted_since": null}});
            if reset["issued"].is_null() {
                reset["issued"] = reset["phase_since"].clone();
            }
        }
        check(&name, &["--hot-reset"], &state, expected).await;
    }
}
