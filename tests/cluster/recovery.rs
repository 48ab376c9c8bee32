//! From a fatal fault to a repaired chip, with no human act. The benchmark times it.

use serde_json::{Value, json};

use crate::chart::{in_agent, install};
use crate::lab::eventually;
use crate::node::*;

const GATE: &str = "npu-agent.io/chips-healthy";
/// One reset hits one of its chips.
const MACHINE: &str = "atlas-350";
const RESOURCE: &str = "huawei.com/npu";

fn deployment_and_service(replicas: u32) -> Value {
    let labels = json!({"app": "model"});
    let mut spec = pod("", 1)["spec"].take();
    spec["restartPolicy"] = json!("Always");
    spec["readinessGates"] = json!([{"conditionType": GATE}]);
    spec["containers"][0]["resources"]["limits"] = json!({RESOURCE: 1});
    let deployment = json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "model"},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        },
    });
    let service = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "model"},
        "spec": {"selector": labels, "ports": [{"port": 80}]},
    });
    json!({"apiVersion": "v1", "kind": "List", "items": [deployment, service]})
}

/// Waits until the Service has this many ready pods, and returns their names.
fn serving_pods(node: &Node, count: usize) -> Vec<String> {
    eventually(&format!("{count} pods in the Service"), || {
        let slices = node.get("endpointslices -l kubernetes.io/service-name=model");
        let endpoints = slices["items"][0]["endpoints"].as_array()?.iter();
        let ready = endpoints.filter(|endpoint| endpoint["conditions"]["ready"] == true);
        let names = ready.filter_map(|endpoint| endpoint["targetRef"]["name"].as_str());
        Some(Vec::from_iter(names.map(str::to_owned))).filter(|names| names.len() == count)
    })
}

fn chip_of(node: &Node, pod: &str) -> usize {
    let device = node.exec(pod, "echo /dev/davinci[0-9]*").unwrap();
    device.strip_prefix("/dev/davinci").unwrap().parse().unwrap()
}

#[test]
fn a_pod_leaves_its_service_and_its_faulty_chip_which_is_reset_tested_and_offered_again() {
    let node = Node::bare();
    node.install_driver(MACHINE);
    node.mock("boot-time 1s");
    let settings = json!({
        "evict-pods": true, "evict-delay": "2s", "hot-reset": true, "acceptance-test": "/bin/true",
        "poll-interval": "200ms", "reset-idle": "1s", "recovery-delay": "1s", "boot-grace": "1s",
    });
    install(&node, &format!("--set-json 'settings={settings}'"));
    node.apply(&deployment_and_service(2).to_string());
    let [victim, bystander] = serving_pods(&node, 2).try_into().unwrap();
    let bystanders_start = Node::incarnation(&node.running(&bystander));
    let chip = chip_of(&node, &victim);

    // The annotation holds the eviction back, so that it is the gate that takes the pod out.
    node.sh(&format!("kubectl annotate pod {victim} npu-agent.io/evict=false"));
    node.mock(&format!("raise {chip} 80E18000"));
    assert_eq!(serving_pods(&node, 1), [bystander.as_str()]);
    node.sh(&format!("kubectl annotate pod {victim} npu-agent.io/evict-"));

    let mut after = serving_pods(&node, 2);
    after.retain(|name| *name != bystander);
    assert_eq!(after.len(), 1, "{after:?}");
    assert_ne!(after[0], victim);
    assert_ne!(chip_of(&node, &after[0]), chip);

    eventually("the chip's return", || {
        let status = in_agent(&node, "npu-agent status --json");
        let status: Value = serde_json::from_str(&status).unwrap();
        let chip = &status["chips"][chip];
        (chip["last_test"]["outcome"] == "passed" && chip["reasons"] == json!([])).then_some(())
    });
    assert_eq!(Node::incarnation(&node.running(&bystander)), bystanders_start);
    let events = node.get("events").to_string();
    assert!(events.contains("NPUEvicted") && !events.contains("AdmissionError"), "{events}");
}
