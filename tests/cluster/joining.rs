//! What any cluster sees of the node.

use serde_json::{Value, json};

use crate::lab::eventually;
use crate::node::*;

fn condition(node: &Value) -> Value {
    let conditions = node["status"]["conditions"].as_array().cloned().unwrap_or_default();
    conditions.into_iter().find(|condition| condition["type"] == "NPUHealthy").unwrap_or_default()
}

fn labelled(node: &Node, key: &str, value: Value) -> Value {
    node.until("node/lab", key, |node_object| node_object["metadata"]["labels"][key] == value)
}

fn counter(node: &Node, name: &str) -> u64 {
    let address = node.agent_pod()["status"]["podIP"].as_str().unwrap().to_owned();
    node.sh(&format!("busybox wget -qO- http://{address}:8082/metrics | sed -n 's/^{name} //p'"))
        .parse()
        .unwrap()
}

#[test]
fn n2_a_job_is_placed_by_derived_labels_a_toleration_and_the_resource() {
    let node = Node::bare();
    node.install_driver("atlas-800-9000");
    node.sh("kubectl label node lab servertype=by-hand; kubectl taint node lab admin=1:PreferNoSchedule");
    node.configure("node-labels: node.type=aic.ml.gpu\ntaint: nvidia.com/gpu=present:NoSchedule\ntaint-when-unfit: true");
    node.deploy();
    let labels = labelled(&node, "npu-agent.io/healthy", json!("8"))["metadata"]["labels"].clone();
    for (key, value) in [
        ("accelerator", "huawei-Ascend910"),
        ("accelerator-type", "module"),
        ("host-arch", if cfg!(target_arch = "aarch64") { "huawei-arm" } else { "huawei-x86" }),
        ("huawei.com/driver.version", "24.1.0"),
        ("mind-cluster/npu-chip-memory", "32G"),
        ("node.kubernetes.io/npu.chip.name", "910ProB"),
        ("npu-agent.io/largest-free-group", "4"),
        ("servertype", "by-hand"),
    ] {
        assert_eq!(labels[key], value, "{key}");
    }

    let (mut job, mut intolerant) = (pod("job", 5), pod("intolerant", 1));
    job["spec"]["nodeSelector"] = json!({"node.type": "aic.ml.gpu", "accelerator-type": "module"});
    intolerant["spec"]["nodeSelector"] = job["spec"]["nodeSelector"].clone();
    job["spec"]["tolerations"] = json!([{"key": "nvidia.com/gpu", "value": "present"}]);
    node.run(&job);
    node.apply(&intolerant.to_string());
    node.until("pod/intolerant", "a refusal", |pod| {
        pod["status"]["conditions"].to_string().contains("untolerated taint")
    });
    labelled(&node, "npu-agent.io/largest-free-group", json!("3"));
    node.sh("kubectl delete pod intolerant");

    let tainted = |keys: &[&str]| {
        let has = |node_object: &Value| {
            node_object["spec"]["taints"]
                .as_array()
                .unwrap()
                .iter()
                .map(|taint| &taint["key"])
                .eq(keys.iter().copied())
        };
        node.until("node/lab", &format!("taints {keys:?}"), has)
    };
    node.sh("kubectl annotate node lab npu-agent.io/cordon=0,1,2,3,4,5,6,7");
    tainted(&["admin", "nvidia.com/gpu", "npu-agent.io/unfit"]);
    node.sh("kubectl annotate node lab npu-agent.io/cordon-");
    tainted(&["admin", "nvidia.com/gpu"]);
    node.configure("");
    node.restart_agent();
    assert_eq!(tainted(&["admin"])["metadata"]["labels"]["node.type"], Value::Null);
}

#[test]
fn n3_the_cluster_is_told_of_each_change_once_and_catches_up_after_an_outage() {
    let node = Node::serving(SERVER, "");
    node.run(&pod("job", 2));
    node.until("pod/job", "its chips", |pod| {
        pod["metadata"]["annotations"]["huawei.com/AscendReal"] == chips("0,1")
    });
    node.mock("raise 1 80E0020B");
    let message = "Ascend910-1: fault 80E0020B (SeparateNPU): HBM critically hot";
    let sick = node.until("node/lab", "the condition", |node_object| {
        condition(node_object)["status"] == "False"
    });
    assert_eq!(condition(&sick)["message"], message);
    node.sh("kubectl annotate node lab npu-agent.io/cordon='2, Ascend910-5'");
    node.allocatable(5);
    node.sh("kubectl annotate --overwrite node lab npu-agent.io/cordon=2.5");
    let status = node.status_when("the complaint", |status| {
        status["problems"].to_string().contains("lifts no cordon")
    });
    assert_eq!(status["chips"][5]["offered"], false);
    node.reports(&[("", "3,4,6,7"), ("-Recovering", "2,5")]);
    labelled(&node, "npu-agent.io/healthy", json!("5"));
    let fleet = node.agent("fleet --trouble -l npu-agent.io/healthy=5").unwrap();
    let words = Vec::from_iter(fleet.split_whitespace()).join(" ");
    for part in [
        "lab Ready Running",
        " 1 - 910B3 5/8 4 ",
        "Ascend910-1: fault 80E0020B (SeparateNPU) for ",
        "HBM critically hot; used by default/job",
        "Ascend910-2,5: cordon for ",
    ] {
        assert!(words.contains(part), "{part}: {fleet}");
    }
    assert!(!fleet.contains("Cannot list"), "{fleet}");

    // The agent starts, and a chip is mended, with no API server.
    node.control("stop-apiserver", &[]);
    node.signal_agent("TERM");
    let restarted = || node.agent_log().matches("registered with kubelet resource").count() == 2;
    eventually("the agent's restart", || restarted().then_some(()));
    node.mock("mend");
    eventually("the chip's return", || node.agent_log().contains("chip offered").then_some(()));
    node.control("start-apiserver", &[]);
    node.reports(&[("-Unhealthy", ""), ("-Recovering", "2,5")]);
    node.sh("kubectl annotate node lab npu-agent.io/cordon-");
    node.until("node/lab", "the condition", |node_object| {
        condition(node_object)["status"] == "True"
    });

    let expected = [
        "Node NPUFaulty",
        "Node NPUFit",
        "Node NPUFit",
        "Node NPUFit",
        "Node NPUWithheld",
        "Node NPUWithheld",
        "Pod NPUFaulty",
        "Pod NPUFit",
    ];
    let events = "kubectl get events --field-selector source=npu-agent -o json | jq -r '.items[] | .involvedObject.kind + \" \" + .reason' | sort";
    eventually("one Event for each change", || node.sh(events).lines().eq(expected).then_some(()));
    assert!(
        node.sh("kubectl describe pod job")
            .contains(&format!("{message}. Kubelet will not evict this pod"))
    );

    node.reports(&[("", "2,3,4,5,6,7")]);
    labelled(&node, "npu-agent.io/largest-free-group", json!("6"));
    node.status_when("calm", |status| status["problems"] == json!([]));
    let writes = counter(&node, "npu_agent_api_writes_total");
    // Each of these wakes every writer, and must not make it write.
    for round in 0..10 {
        node.sh(&format!("kubectl label --overwrite node lab round={round}; kubectl annotate --overwrite pod job huawei.com/round={round}"));
        node.agent("status").unwrap();
    }
    assert_eq!(counter(&node, "npu_agent_api_writes_total"), writes);
}
