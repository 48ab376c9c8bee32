//! The Helm chart, installed in a cluster.

use std::fs;

use serde_json::{Value, json};

use crate::lab::{REPOSITORY, eventually};
use crate::node::*;

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/helm/npu-agent");
const CONFINED: &str = "may change only its own node";

pub fn install(node: &Node, flags: &str) {
    node.sh(&format!(
        "helm upgrade --install npu-agent '{CHART}' -n npu --create-namespace {flags}
         kubectl rollout status -n npu ds/npu-agent --timeout=90s"
    ));
}

pub fn in_agent(node: &Node, line: &str) -> String {
    node.sh(&format!("kubectl exec -n npu ds/npu-agent -- {line}"))
}

#[test]
fn n1_the_chart_serves_a_tainted_node_and_a_job_outlives_upgrade_and_uninstall() {
    let node = Node::bare();
    node.install_driver(SERVER);
    node.sh("kubectl taint node lab admin=1:NoSchedule admin=1:NoExecute
             kubectl label node lab accelerator=huawei-Ascend910 team=a");
    let before = node.get("node/lab");
    install(&node, "--wait --set settings.taint=npu=yes:NoSchedule,settings.node-labels=pool=npu");
    node.allocatable(8);
    let agent = || node.get("pods -n npu")["items"][0].clone();
    let first = agent();
    assert_eq!(first["spec"]["priorityClassName"], "system-node-critical");
    let mut job = pod("job", 2);
    job["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    let job = Node::incarnation(&node.run(&job));

    the_agent_writes_its_own_objects_and_no_others(&node);
    let checks = in_agent(&node, "npu-agent doctor || true");
    assert!(checks.contains("kinds of request are allowed"), "{checks}");

    node.mock("hang 5");
    node.allocatable(7);
    install(&node, "--wait --reuse-values --set settings.log-format=json");
    assert_ne!(agent()["metadata"]["uid"], first["metadata"]["uid"]);
    node.mock("mend");
    node.allocatable(8);

    node.sh("helm get values npu-agent -n npu -o yaml >values.yaml
             helm uninstall npu-agent -n npu --wait");
    node.until("pods -n npu", "none", |pods| pods["items"] == json!([]));
    let cleanup = "-n npu -f values.yaml --set cleanup=true";
    node.sh(&format!("helm install npu-agent '{CHART}' {cleanup}"));
    eventually("a refusal", || {
        let log = node.try_sh("kubectl logs -n npu ds/npu-agent").ok()?;
        log.contains("pods still use NPUs here: default/job").then_some(())
    });
    assert_eq!(Node::incarnation(&node.get("pod/job")), job);
    assert_eq!(node.exec("job", "list_chips").unwrap(), "Ascend910-0 910B3\nAscend910-1 910B3");
    assert_eq!(node.get("node/lab")["metadata"]["labels"]["pool"], "npu");

    node.sh("kubectl delete pod job; kubectl rollout status -n npu ds/npu-agent --timeout=90s");
    let after = node.get("node/lab");
    for part in ["/metadata/labels", "/metadata/annotations", "/spec/taints"] {
        assert_eq!(after.pointer(part), before.pointer(part), "{part}");
    }
    assert!(!after["status"]["conditions"].to_string().contains("NPUHealthy"));
    assert!(node.sh("kubectl logs -n npu ds/npu-agent").contains("Removed resource huawei.com/"));
    assert_eq!(node.get(DEVICE_INFO), Value::Null);
    assert_eq!(node.sh("ls -A /var/lib/npu-agent"), "");
}

fn the_agent_writes_its_own_objects_and_no_others(node: &Node) {
    let mut elsewhere = pod("elsewhere", 1);
    elsewhere["spec"]["nodeName"] = json!("other");
    node.apply(
        &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}}).to_string(),
    );
    node.apply(&elsewhere.to_string());
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": "npu-agent.0"},
        "involvedObject": {"kind": "Node", "name": "other"},
        "source": {"component": "npu-agent", "host": "lab"},
    });
    fs::write(node.scratch("event.json"), event.to_string()).unwrap();
    let token = in_agent(node, "cat /var/run/secrets/kubernetes.io/serviceaccount/token");
    node.sh(&format!(
        "cp $KUBECONFIG agent.conf; export KUBECONFIG=agent.conf
         kubectl config set-credentials agent --token={token}
         kubectl config set-context lab --user=agent
         echo '{{\"metadata\": {{\"annotations\": {{\"a\": \"b\"}}}}}}' >patch.json"
    ));
    // Kubectl would get each object first, which the role does not allow.
    let patch = |path: &str| {
        format!(
            "curl -sS --fail-with-body --noproxy '*' --cacert /run/lab/ca.crt -X PATCH -d @patch.json \
             -H 'Authorization: Bearer {token}' -H 'Content-Type: application/merge-patch+json' \
             https://127.0.0.1/api/v1/{path} >&2"
        )
    };
    let kubectl = |line: &str| format!("kubectl --kubeconfig=agent.conf {line}");
    for write in [
        patch("nodes/other"),
        patch("nodes/other/status"),
        patch("namespaces/default/pods/elsewhere"),
        kubectl("create configmap -n kube-system mindx-dl-deviceinfo-other"),
        kubectl("create configmap -n kube-system coredns"),
        kubectl("create -f event.json"),
    ] {
        let error = node.try_sh(&write).unwrap_err();
        assert!(error.contains(CONFINED), "{error}");
    }
    node.sh("kubectl delete pod elsewhere --force; kubectl delete node other");

    node.mock("raise 1 80E18402");
    node.reports(&[("-Unhealthy", "1")]);
    node.until("pod/job", "its chips", |pod| {
        pod["metadata"]["annotations"]["huawei.com/AscendReal"] == chips("0,1")
    });
    node.until("node/lab", "its label and condition", |node_object| {
        node_object["metadata"]["labels"]["npu-agent.io/healthy"] == "7"
            && node_object["status"]["conditions"].to_string().contains("ChipsUnfit")
    });
    node.until("events --field-selector reason=NPUFaulty", "two", |events| {
        events["items"][1].is_object()
    });
    let status = embedded(&json!(in_agent(node, "npu-agent status --json")));
    assert_eq!(status["problems"], json!([]));
    node.mock("mend");
    node.allocatable(8);
}

#[test]
fn the_mock_runs_the_examples_on_a_node_without_a_driver() {
    let node = Node::bare();
    node.sh("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=npu \
               -keyout tls.key -out tls.crt
             kubectl create namespace npu
             kubectl create secret tls pem -n npu --cert=tls.crt --key=tls.key
             ctr images tag localhost/busybox:lab docker.io/library/busybox:1.37
             echo '{\"SeparateNPUCodes\": [\"80E00209\"]}' >levels.json");
    install(
        &node,
        r"--set mock=true,tls.secretName=pem --set-file 'policyFiles.faultCode\.json=levels.json'",
    );
    node.allocatable(8);
    node.sh(&format!("kubectl apply --validate=strict -f '{REPOSITORY}/deploy/examples'"));
    node.running("npu-pod");
    assert_eq!(node.exec("npu-pod", "ls /dev/davinci[0-9]*").unwrap().lines().count(), 1);
    node.until("job/npu-job", "its end", |job| job["status"]["succeeded"] == 1);
    assert_eq!(node.sh("kubectl logs job/npu-job").lines().count(), 4);
    node.until("deployment/npu-service", "ready", |deployment| {
        deployment["status"]["readyReplicas"] == 2
    });

    assert!(in_agent(&node, "npu-agent explain 80E00209").contains("SeparateNPU"));
    in_agent(&node, "npu-agent mock raise 7 80E00209");
    node.allocatable(7);

    node.sh(&format!("kubectl delete -f '{REPOSITORY}/deploy/examples'"));
    install(&node, "--reuse-values --set cleanup=true");
    let labels = node.get("node/lab")["metadata"]["labels"].to_string();
    assert!(labels.contains("hostname") && !labels.contains("npu"), "{labels}");
}
