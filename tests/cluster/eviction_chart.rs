//! The rights, Leases and admission policies that the chart renders for eviction. No lab is started.

use serde_json::{Value, json};

use crate::render::{Rendered, render, render_in};

fn names(objects: &Rendered, kind: &str) -> Vec<String> {
    let name = |object: &Value| object["metadata"]["name"].as_str().unwrap().to_owned();
    objects.all(kind).map(name).collect()
}

/// The service accounts that the binding with this suffix has, if there is one.
fn granted(objects: &Rendered, suffix: &str) -> Vec<String> {
    let bindings = objects.all("ClusterRoleBinding").chain(objects.all("RoleBinding"));
    bindings
        .filter(|binding| binding["metadata"]["name"].as_str().unwrap().ends_with(suffix))
        .flat_map(|binding| binding["subjects"].as_array().unwrap())
        .map(|subject| subject["name"].as_str().unwrap().to_owned())
        .collect()
}

fn slots_variable(objects: &Rendered, daemon_set: &str) -> Value {
    let variables = objects.pod(daemon_set)["spec"]["containers"][0]["env"].as_array().unwrap();
    let found = variables.iter().find(|variable| variable["name"] == "NPU_AGENT_EVICT_SLOTS");
    found.map_or(Value::Null, |variable| variable["value"].clone())
}

#[test]
fn each_right_and_its_policy_come_only_with_a_setting_that_needs_them() {
    const ALL: [&str; 3] = [".eviction", ".pod-status", ".slots"];
    for (values, expected) in [
        ("externalSettings: true", &[][..]),
        ("settings: {evict-pods: 'Off', reset-when-busy: ' WAIT', evict-limit: 5}", &[]),
        ("readinessGate: true", &[".pod-status"]),
        ("settings: {reset-when-busy: Hold}", &[".slots"]),
        ("settings: {evict-pods: Dry-Run}", &ALL),
        ("settings: {evict-pods: 'Yes', reset-when-busy: evict}", &ALL),
        ("externalSettings: true\nsettings: {evict-pods: 1}", &ALL),
        ("cleanup: true\nreadinessGate: true\nsettings: {evict-pods: true}", &[]),
    ] {
        let objects = render(&format!("admissionPolicy: true\n{values}")).unwrap();
        let policies = names(&objects, "ValidatingAdmissionPolicy");
        assert_eq!(policies, names(&objects, "ValidatingAdmissionPolicyBinding"));
        for suffix in ALL {
            let is_on = expected.contains(&suffix);
            assert_eq!(!granted(&objects, suffix).is_empty(), is_on, "{values}: {suffix}");
            assert_eq!(
                policies.contains(&format!("npu-agent{suffix}")),
                is_on,
                "{values}: {suffix}"
            );
        }
        let has_slots = expected.contains(&".slots");
        assert_eq!(objects.all("Lease").count(), if has_slots { 3 } else { 0 }, "{values}");
        assert_eq!(slots_variable(&objects, "npu-agent").is_string(), has_slots, "{values}");
        let only_dry_runs = json!(objects.0).to_string().contains("only dry runs");
        assert_eq!(only_dry_runs, values.contains("Dry-Run"), "{values}");
    }
}

#[test]
fn the_pools_of_a_release_share_its_slots_and_have_their_own_rights() {
    let values = "
fullnameOverride: second
settings: {evict-limit: ' +02'}
pools:
  evicts: {nodeSelector: {a: b}, settings: {evict-pods: true, evict-limit: 2}}
  holds: {nodeSelector: {a: c}, settings: {reset-when-busy: hold}, readinessGate: true}";
    let objects = render_in("npu", values).unwrap();
    let both = ["second-pool-evicts", "second-pool-holds"];
    assert_eq!(granted(&objects, "second.npu.eviction"), both[..1]);
    assert_eq!(granted(&objects, "second.npu.pod-status"), both);
    assert_eq!(granted(&objects, "second.npu.slots"), both);
    let leases = names(&objects, "Lease");
    assert_eq!(leases, ["second-eviction-0", "second-eviction-1"]);
    assert_eq!(objects.one("Role", "second.npu.slots")["rules"][1]["resourceNames"], json!(leases));
    for pool in both {
        assert_eq!(slots_variable(&objects, pool), "npu/second-eviction");
    }
    assert_eq!(slots_variable(&objects, "second"), Value::Null);
}

#[test]
fn combinations_that_cannot_work_are_refused() {
    for (values, words) in [
        ("settings: {reset-when-busy: evict, evict-pods: 'no'}", "needs settings.evict-pods"),
        ("settings: {reset-when-busy: hold, kubelet: 'Off'}", "need settings.kubelet"),
        ("settings: {container-recovery: Chip}", "hosts without Kubernetes"),
        ("settings: {acceptance-test: test.sh}", "absolute path"),
        ("settings: {evict-slots: a/b}", "set by the chart"),
        ("pools: {a: {nodeSelector: {a: b}, settings: {evict-limit: 4}}}", "share its slots"),
        ("pools: {a: {nodeSelector: {npu-agent.io/work-must-leave: 'true'}}}", "cannot use"),
    ] {
        let error = render(values).unwrap_err();
        assert!(error.contains(words), "{values}: {error}");
    }
    render("settings: {container-recovery: Never, acceptance-test: ''}").unwrap();
}
