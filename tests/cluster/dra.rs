//! Claims, from the real scheduler to the container.

use std::fs;

use serde_json::{Value, json};

use crate::chart::{in_agent, install};
use crate::kubectl_plugin::why;
use crate::lab::{REPOSITORY, eventually};
use crate::node::*;

const RINGS: &str = "atlas-800-9000";
const SHARED: &str = "/dev/davinci_manager /dev/devmm_svm /dev/hisi_hdc";

fn example(name: &str) -> String {
    fs::read_to_string(format!("{REPOSITORY}/deploy/examples/dra/{name}.yaml")).unwrap()
}

/// Waits until the node's one slice has exactly these devices.
fn slice(node: &Node, devices: &[&str]) -> Value {
    let listing = node.until("resourceslices", &format!("{devices:?}"), |listing| {
        let found = listing["items"][0]["spec"]["devices"].as_array().into_iter().flatten();
        let names = found.filter_map(|device| device["name"].as_str()?.strip_prefix("ascend910-"));
        names.eq(devices.iter().copied())
    });
    assert_eq!(listing["items"].as_array().unwrap().len(), 1);
    listing["items"][0].clone()
}

fn has_exactly(node: &Node, pod: &str, chips: &str) {
    let line =
        "echo /dev/*davinci* /dev/devmm* /dev/hisi*; for it in /dev/*davinci*; do : <>$it; done";
    assert_eq!(node.exec(pod, line).unwrap(), format!("{chips} {SHARED}"));
}

fn status(node: &Node) -> Value {
    embedded(&json!(in_agent(node, "npu-agent status --json")))
}

fn is_confined(node: &Node, mut slice: Value) {
    slice["metadata"] = json!({"name": "other"});
    slice["spec"]["nodeName"] = json!("other");
    fs::write(node.scratch("slice.json"), slice.to_string()).unwrap();
    let token = in_agent(node, "cat /var/run/secrets/kubernetes.io/serviceaccount/token");
    let create = format!(
        "KUBECONFIG=/dev/null kubectl create -f slice.json --validate=false --token={token} \
         --server=https://127.0.0.1 --certificate-authority=/run/lab/ca.crt"
    );
    let error = node.try_sh(&create).unwrap_err();
    assert!(error.contains("only its own node's ResourceSlices"), "{error}");
}

#[test]
fn claims_get_fit_chips_of_one_ring_and_vnpus_and_outlive_restarts() {
    let node = Node::bare();
    node.install_driver(RINGS);
    // The first ring is left with one fit chip and one that is split; the second with 5 and 7.
    for chip in [0, 1, 4, 6] {
        node.mock(&format!("raise {chip} 80E18402"));
    }
    node.mock("dev-nodes /dev");
    node.mock("make-vnpu 3 vir02");
    node.sh("ctr images tag localhost/busybox:lab docker.io/library/busybox:1.37");
    install(&node, "--set settings.dra=true");
    let listed = ["2", "2c-148-3", "5", "7"];
    let first = slice(&node, &listed);
    let lab = node.get("node/lab");
    assert_eq!(first["metadata"]["ownerReferences"][0]["uid"], lab["metadata"]["uid"]);
    assert_eq!(lab["status"]["capacity"][ASCEND910], Value::Null);

    node.apply(
        &[example("large-memory"), example("one-ring"), example("static-vnpu")].join("---\n"),
    );
    let job = Node::incarnation(&node.running("one-ring"));
    has_exactly(&node, "one-ring", "/dev/davinci5 /dev/davinci7");
    node.running("static-vnpu");
    has_exactly(&node, "static-vnpu", "/dev/davinci148");
    assert_eq!(node.get("pod/large-memory")["spec"]["nodeName"], Value::Null);
    why(&node, "large-memory", "claim-unmatched");
    is_confined(&node, first.clone());
    let checks = in_agent(&node, "npu-agent doctor --json || true");
    let checks = embedded(&json!(checks))["checks"].as_array().unwrap().clone();
    for name in ["rbac", "kubelet", "cdi"] {
        let check = checks.iter().find(|check| check["name"] == name).unwrap();
        assert_eq!(check["status"], "pass", "{check}");
    }

    node.sh("rm /run/cdi/*; kubectl delete pod -n npu --all
             kubectl rollout status -n npu ds/npu-agent --timeout=90s");
    assert_eq!(node.sh("ls /run/cdi | wc -l"), "2");
    assert_eq!(slice(&node, &listed), first, "nothing changed, so nothing is written");

    node.sh("echo 'featureGates: {ResourceHealthStatus: true}' >>/run/lab/kubelet.yaml");
    node.control("restart-kubelet", &[]);
    eventually("a slice in place of the one that kubelet deletes", || {
        (slice(&node, &listed)["metadata"]["uid"] != first["metadata"]["uid"]).then_some(())
    });
    node.mock("raise 5 80E18402");
    slice(&node, &["2", "2c-148-3", "7"]);
    let pod = node.until("pod/one-ring", "one chip's fault", |pod| {
        let shown = &pod["status"]["containerStatuses"][0]["allocatedResourcesStatus"][0];
        let health = |chip: &str| {
            let mut devices = shown["resources"].as_array().into_iter().flatten();
            devices
                .find(|device| device["resourceID"].as_str().unwrap().ends_with(chip))
                .map(|device| &device["health"])
        };
        health("-5") == Some(&json!("Unhealthy")) && health("-7") == Some(&json!("Healthy"))
    });
    assert_eq!(Node::incarnation(&pod), job);
    assert_eq!(
        why(&node, "one-ring", "chip-faulty")["chips"],
        json!(["Ascend910-5", "Ascend910-7"])
    );

    eventually("the pod in the status", || {
        (status(&node)["chips"][7]["pods"][0]["pod"] == "one-ring").then_some(())
    });
    let metrics = in_agent(&node, "wget -qO- http://127.0.0.1:8082/metrics");
    let named = |line: &&str| line.contains(r#"pod_name="one-ring""#) && line.contains(r#"id="7""#);
    assert!(metrics.lines().any(|line| named(&line)), "{metrics}");

    node.sh("kubectl delete pod one-ring static-vnpu large-memory");

    // A 910A makes no vNPUs on demand, so the node becomes a server that does, and has 64 GiB.
    node.sh("kubectl delete ds -n npu npu-agent --cascade=foreground
         rm -r /var/lib/npu-agent /usr/local/Ascend /dev/*davinci* /dev/devmm_svm /dev/hisi_hdc");
    node.install_driver(SERVER);
    node.mock("dev-nodes /dev");
    install(&node, "--reuse-values --set settings.dynamic-vnpu=true");
    node.apply(&[example("large-memory"), example("new-vnpu")].join("---\n"));
    node.running("large-memory");
    node.running("new-vnpu");
    let made = node.sh("ls /dev/vdavinci*");
    has_exactly(&node, "new-vnpu", &made.replace("vdavinci", "davinci"));
    node.sh("kubectl delete pod new-vnpu large-memory");
    eventually("the vNPU's end", || node.try_sh(&format!("test ! -e {made}")).ok());
    assert_eq!(node.sh("ls /run/cdi"), "");
    assert_eq!(status(&node)["problems"], json!([]));

    install(&node, "--reuse-values --set cleanup=true");
    assert!(node.sh("kubectl logs -n npu ds/npu-agent").contains("Removed ResourceSlice"));
    assert_eq!(node.get("resourceslices")["items"], json!([]));
}
