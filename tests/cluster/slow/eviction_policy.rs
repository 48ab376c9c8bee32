//! What the chart's admission policies let the agent's own token do to pods and slots.

use std::fs;

use serde_json::{Value, json};

use crate::chart::{in_agent, install};
use crate::lab::eventually;
use crate::node::{Node, embedded, pod};

const PODS: &str = "api/v1/namespaces/default/pods";
const SLOT: &str = "apis/coordination.k8s.io/v1/namespaces/npu/leases/npu-agent-eviction-0";

/// Makes requests to the lab's API server as the agent on the node `lab`.
struct AsAgent<'a> {
    node: &'a Node,
    token: String,
}

impl AsAgent<'_> {
    fn send(&self, method: &str, path: &str, body: &Value) -> Result<String, String> {
        fs::write(self.node.scratch("body.json"), body.to_string()).unwrap();
        let kind = if method == "PATCH" { "strategic-merge-patch+json" } else { "json" };
        self.node.try_sh(&format!(
            "curl -sS --fail-with-body --noproxy '*' --cacert /run/lab/ca.crt -X {method} \
             -d @body.json -H 'Authorization: Bearer {}' -H 'Content-Type: application/{kind}' \
             https://127.0.0.1/{path} >&2",
            self.token
        ))
    }

    #[track_caller]
    fn is_refused(&self, method: &str, path: &str, body: &Value, words: &str) {
        let error = self.send(method, path, body).expect_err(words);
        assert!(error.contains(words), "{body}: {error}");
    }
}

fn check(node: &Node, name: &str) -> Value {
    let report = embedded(&in_agent(node, "npu-agent doctor --json || true").into());
    report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap().clone()
}

fn admission_is(node: &Node, status: &str, lines: usize) {
    eventually(&format!("admission: {status}"), || {
        let check = check(node, "admission");
        let cures = usize::from(status == "warn");
        let has = |key: &str, count| check[key].as_array().unwrap().len() == count;
        (check["status"] == status && has("seen", lines) && has("cures", cures)).then_some(())
    });
}

#[test]
fn the_agent_reaches_only_its_own_pods_and_slot_and_doctor_warns_without_the_policy() {
    let node = &Node::bare();
    install(node, "--set mock=true,readinessGate=true,admissionPolicy=false");
    admission_is(node, "warn", 1);
    install(node, "--reuse-values --set settings.evict-pods=dry-run,admissionPolicy=true");
    admission_is(node, "pass", 2);
    for name in ["rbac", "eviction-slots"] {
        assert_eq!(check(node, name)["status"], "pass", "{}", check(node, name));
    }

    node.allocatable(8);
    node.run(&pod("here", 1));
    let mut elsewhere = pod("elsewhere", 1);
    elsewhere["spec"]["nodeName"] = json!("other");
    node.apply(r#"{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}}"#);
    node.apply(&elsewhere.to_string());
    let token = in_agent(node, "cat /var/run/secrets/kubernetes.io/serviceaccount/token");
    let agent = &AsAgent { node, token };
    evictions_are_confined(agent);
    pod_status_is_confined(agent);
    slots_are_confined(agent);
    for policy in node.get("validatingadmissionpolicies")["items"].as_array().unwrap() {
        let is_new = policy["metadata"]["name"].as_str().unwrap().contains('.');
        let warnings = &policy["status"]["typeChecking"]["expressionWarnings"];
        assert!(!is_new || warnings.is_null(), "{warnings:#}");
    }
}

fn evictions_are_confined(agent: &AsAgent) {
    let eviction = |name: &str| {
        let uid = &agent.node.get(&format!("pod/{name}"))["metadata"]["uid"];
        json!({
            "metadata": {"name": name, "labels": {"npu-agent.io/eviction": "true"}},
            "deleteOptions": {"preconditions": {"uid": uid}, "dryRun": ["All"]},
        })
    };
    let path = |name: &str| format!("{PODS}/{name}/eviction");
    agent.send("POST", &path("here"), &eviction("here")).unwrap();
    agent.is_refused(
        "POST",
        &path("elsewhere"),
        &eviction("elsewhere"),
        "only its own node's pods",
    );
    for (part, key, value, words) in [
        ("metadata", "labels", json!({}), "must label"),
        ("deleteOptions", "preconditions", json!({}), "UID"),
        ("deleteOptions", "preconditions", json!({"uid": "old"}), "another UID"),
        ("deleteOptions", "gracePeriodSeconds", json!(0), "grace period"),
        ("deleteOptions", "dryRun", json!([]), "only dry runs"),
    ] {
        let mut eviction = eviction("here");
        eviction[part][key] = value;
        agent.is_refused("POST", &path("here"), &eviction, words);
    }
    let unlabelled =
        json!({"metadata": {"name": "elsewhere"}, "deleteOptions": {"dryRun": ["All"]}});
    fs::write(agent.node.scratch("eviction.json"), unlabelled.to_string()).unwrap();
    agent.node.sh(&format!("kubectl create --raw /{} -f eviction.json", path("elsewhere")));
}

fn pod_status_is_confined(agent: &AsAgent) {
    let condition =
        |kind, status| json!({"status": {"conditions": [{"type": kind, "status": status}]}});
    let path = |name: &str| format!("{PODS}/{name}/status");
    for status in ["True", "False"] {
        agent
            .send("PATCH", &path("here"), &condition("npu-agent.io/chips-healthy", status))
            .unwrap();
    }
    let ours = condition("npu-agent.io/chips-healthy", "False");
    agent.is_refused("PATCH", &path("elsewhere"), &ours, "only of its own node's pods");
    for patch in [
        condition("Ready", "False"),
        condition("example.com/other", "True"),
        json!({"status": {"phase": "Failed"}}),
        json!({"status": {"message": "new"}}),
        json!({"status": {"startTime": null}}),
        json!({"metadata": {"labels": {"a": "b"}}}),
        json!({"metadata": {"annotations": {"a": "b"}}}),
    ] {
        agent.is_refused("PATCH", &path("here"), &patch, "only the condition");
    }
}

fn slots_are_confined(agent: &AsAgent) {
    let now = agent.node.sh("date -u +%Y-%m-%dT%H:%M:%S.000000Z");
    let held_by = |holder: &str| {
        let mut slot = agent.node.get("lease/npu-agent-eviction-0 -n npu");
        slot["spec"]["holderIdentity"] = json!(holder);
        slot["spec"]["renewTime"] = json!(now);
        slot
    };
    agent.is_refused("PUT", SLOT, &held_by("other"), "only as its own node");
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "gone"});
    for (part, key, value, words) in [
        ("spec", "renewTime", json!("2999-01-01T00:00:00.000000Z"), "ahead of"),
        ("spec", "leaseDurationSeconds", json!(1), "duration"),
        ("metadata", "labels", json!({}), "labels"),
        ("metadata", "ownerReferences", json!([owner]), "owner"),
    ] {
        let mut slot = held_by("lab");
        slot[part][key] = value;
        agent.is_refused("PUT", SLOT, &slot, words);
    }
    agent.send("PUT", SLOT, &held_by("lab")).unwrap();
    agent.send("PUT", SLOT, &held_by("")).unwrap();

    agent.node.apply(&held_by("other").to_string());
    agent.is_refused("PUT", SLOT, &held_by("lab"), "another node holds");
    agent.is_refused("PUT", SLOT, &held_by(""), "only as its own node");
}
