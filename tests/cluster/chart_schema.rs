//! The chart's schema against the agent's own check of the same settings. This starts no lab.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::node::BINARY;
use crate::render::render;

/// The objects that Helm renders for these settings, or its error.
fn template(settings: &str) -> Result<Vec<Value>, String> {
    Ok(render(&format!("settings:\n  {}\n", settings.replace('\n', "\n  ")))?.0)
}

fn agent_accepts(settings: &str) -> bool {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("config.yaml");
    fs::write(&file, settings).unwrap();
    Command::new(BINARY).arg("check-config").arg(file).output().unwrap().status.success()
}

#[test]
fn the_chart_takes_every_spelling_that_the_agent_takes() {
    for settings in [
        "policy: {levels: {'0x80e01801': preseparatenpu, 81078603: SubHealthFault}, withhold: Hang}
node-labels: {example.com/team: a, gpu: true, rack: 7}
metric-groups: {Optical: off, hccs: 1m 30s}
taint: gpu=present:noschedule
pci: {resource: example.com/fpga, vendor: '0x10EE', device: '6a90', nodes: drm/renderD*}
log-level: DEBUG
backend: Auto
hot-reset: 'Yes'
share-count: '2'
single-die: ''",
        "policy:
  levels:
  hang-detection: 1
  degradation:
    throttled: {after: 5m, clock-percent: '90'}
    link-degraded: {hccs-errors: 0}
    optics: {enabled: off, min-dbm: -7.5, max-dbm: '4.5'}
  withhold: [hang, LEFTOVER-PROCESS]
  repeat-offenders: {enabled: 'on', fault-window-hours: '720', fault-threshold: 50, fault-free-hours: -1}
node-labels: 'a=b, c'
metric-groups: [optical=off, hccs = 10s]
listen: '[::]:9000'
recovery-delay: 1500ms
boot-timeout: 2 minutes
log-format:",
    ] {
        let objects = template(settings).unwrap();
        let map = objects.iter().find(|object| object["kind"] == "ConfigMap").unwrap();
        assert!(agent_accepts(settings), "{settings}");
        assert!(agent_accepts(map["data"]["config.yaml"].as_str().unwrap()), "{map}");
    }
}

#[test]
fn the_settings_that_shape_the_objects_do_so_in_any_spelling() {
    let usual = template("dra: true\nvolcano: false\nhost-health: true\ninject: cdi").unwrap();
    let other = template("dra: 'Yes'\nvolcano: 'off'\nhost-health: 1\ninject: CDI\nstate-dir:");
    assert_eq!(other.unwrap(), usual);
}

#[test]
fn the_chart_refuses_the_mistakes_that_the_agent_refuses() {
    for (settings, words) in [
        ("policy: {levels: {'80E01801': PreSeperateNPU}}", "PreSeparateNPU"),
        ("policy: {levels: {'80E01801': ManuallySeparateNPU}}", "80E01801"),
        ("policy: {levels: {'80E0180G': SeparateNPU}}", "80E0180G"),
        ("policy: {level: {}}", "level"),
        ("policy: {withhold: [hang, adress]}", "withhold"),
        ("policy: {withhold: hung}", "withhold"),
        ("policy: {degradation: {throtled: {after: 1m}}}", "throtled"),
        ("policy: {degradation: {link-flapping: {drops: 1}}}", "drops"),
        ("policy: {degradation: {optics: {min-dbm: -41}}}", "min-dbm"),
        ("policy: {hang-detection: ture}", "hang-detection"),
        ("policy: {repeat-offenders: {fault_threshold: 3}}", "fault_threshold"),
        ("policy: {repeat-offenders: {fault-threshold: 51}}", "fault-threshold"),
        ("policy: {repeat-offenders: {fault-window-hours: '721'}}", "fault-window-hours"),
        ("policy: {repeat-offenders: {fault-free-hours: 0}}", "fault-free-hours"),
        ("log-level: verbose", "log-level"),
        ("recovery-delay: 5", "recovery-delay"),
        ("share-count: 101", "share-count"),
        ("listen: localhost:8082", "listen"),
        ("taint: gpu:Never", "taint"),
        ("node-labels: {a: b c}", "node-labels"),
        ("metric-groups: {opticl: off}", "opticl"),
        ("metric-groups: hccs=10", "metric-groups"),
        ("pci: [{resource: a.com/b, vendor: '1', device: '1', node: [a]}]", "node"),
    ] {
        let error = template(settings).expect_err(settings);
        assert!(error.contains("schema") && error.contains(words), "{settings}: {error}");
        assert!(!agent_accepts(settings), "{settings}");
    }
    // Helm reads this code as a number, and would pass it on in decimal.
    assert!(template("policy: {levels: {0x80E01801: SeparateNPU}}").is_err());
}
