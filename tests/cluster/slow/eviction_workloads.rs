//! Evictions against Kubernetes' own budgets, Jobs, scheduler and DRA.

use std::fs;

use serde_json::{Value, json};

use crate::chart::{in_agent, install};
use crate::kubectl_plugin::why;
use crate::lab::{REPOSITORY, eventually};
use crate::node::*;

const FATAL: &str = "80E18402";

fn example(name: &str) -> String {
    fs::read_to_string(format!("{REPOSITORY}/deploy/examples/{name}.yaml")).unwrap()
}

fn is_ready(pod: &Value) -> bool {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    pod["metadata"]["deletionTimestamp"].is_null()
        && conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

/// Waits until `count` pods with this label are ready, none of them `gone`, and returns each with
/// its chip. No pod may have been refused by kubelet.
fn ready_pods(node: &Node, label: &str, count: usize, gone: &str) -> Vec<(String, String)> {
    let names = eventually(&format!("{count} ready pods of {label}"), || {
        let listing = node.get(&format!("pods -l {label}"));
        let pods = listing["items"].as_array()?;
        assert!(pods.iter().all(|pod| pod["status"]["reason"].is_null()), "{listing}");
        let ready = pods.iter().filter(|pod| is_ready(pod));
        let names: Vec<_> =
            ready.map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned()).collect();
        (names.len() == count && names.iter().all(|name| name != gone)).then_some(names)
    });
    let with_chip = |name: String| {
        let device = node.exec(&name, "ls /dev/davinci[0-9]*").unwrap();
        (name, device.trim_start_matches("/dev/davinci").to_owned())
    };
    names.into_iter().map(with_chip).collect()
}

fn told(node: &Node, pod: &str, reason: &str, words: &str) {
    let events = format!("events --field-selector involvedObject.name={pod},reason={reason}");
    let listing = node.until(&events, words, |listing| listing.to_string().contains(words));
    assert_eq!(listing["items"].as_array().unwrap().len(), 1, "{listing}");
}

/// Breaks the chip of one of `count` pods, and waits until all are ready on other chips.
fn moves(node: &Node, label: &str, count: usize) {
    let (pod, chip) = ready_pods(node, label, count, "").remove(0);
    node.mock(&format!("raise {chip} {FATAL}"));
    told(node, &pod, "NPUEvicted", FATAL);
    eventually("every pod on another chip", || {
        ready_pods(node, label, count, &pod).iter().all(|(_, now)| *now != chip).then_some(())
    });
}

fn a_budget_holds_a_pod_that_has_left_its_service(node: &Node) {
    let deployment = example("eviction/deployment");
    node.apply(
        &deployment
            .replace("AlwaysAllow", "IfHealthyBudget")
            .replace("minAvailable: 1", "minAvailable: 2"),
    );
    let pods = ready_pods(node, "app=npu-chat", 2, "");
    let (pod, chip) = &pods[0];
    node.until("pdb/npu-chat", "both pods", |budget| budget["status"]["currentHealthy"] == 2);
    // The gate's writer knows a successor by these words.
    let stale = json!({"metadata": {"uid": "earlier"}, "status": {"message": "changed"}});
    let refusal =
        node.try_sh(&format!("kubectl patch pod {pod} --subresource=status -p '{stale}'"));
    assert!(refusal.as_ref().is_err_and(|why| why.contains("metadata.uid")), "{refusal:?}");

    node.mock(&format!("raise {chip} {FATAL}"));
    node.until("endpointslices -l kubernetes.io/service-name=npu-chat", "one ready", |slices| {
        let endpoints = slices["items"][0]["endpoints"].as_array().into_iter().flatten();
        let ready = endpoints.filter(|endpoint| endpoint["conditions"]["ready"] == true);
        ready.map(|endpoint| &endpoint["targetRef"]["name"]).eq([&json!(pods[1].0)])
    });
    told(node, pod, "NPUEvictionHeld", "the PodDisruptionBudget npu-chat");
    assert!(node.get(&format!("pod/{pod}"))["metadata"]["deletionTimestamp"].is_null());
    assert!(why(node, pod, "chip-faulty").to_string().contains("eviction-held"));

    node.apply(&deployment);
    told(node, pod, "NPUEvicted", FATAL);
    let after = ready_pods(node, "app=npu-chat", 2, pod);
    assert!(after.contains(&pods[1]) && after.iter().all(|(_, now)| now != chip), "{after:?}");
}

fn the_job_goes_on_without_counting_a_failure(node: &Node) {
    node.apply(&example("eviction/job"));
    moves(node, "job-name=npu-train", 1);
    let status = &node.get("job/npu-train")["status"];
    assert!(status["failed"].is_null() && status["succeeded"].is_null(), "{status}");
}

/// A Deployment whose pods have these resources, and the claim `npu` if they use one.
fn deploy(node: &Node, app: &str, replicas: usize, resources: Value) {
    let mut spec = pod(app, 1)["spec"].take();
    spec["restartPolicy"] = json!("Always");
    if resources["claims"].is_array() {
        spec["resourceClaims"] =
            json!([{"name": "npu", "resourceClaimTemplateName": "large-memory"}]);
    }
    spec["containers"][0]["resources"] = resources;
    let template = json!({"metadata": {"labels": {"app": app}}, "spec": spec});
    let deployment = json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": app},
        "spec": {"replicas": replicas, "selector": {"matchLabels": {"app": app}}, "template": template},
    });
    node.apply(&deployment.to_string());
}

/// Each of two chips has three shares. Pods that find no room must wait, and not fail at admission.
fn replacements_wait_on_a_full_node(node: &Node) {
    node.mock("mend");
    node.sh("kubectl scale deployment shares --replicas=6");
    let (_, chip) = ready_pods(node, "app=shares", 6, "").remove(0);
    node.mock(&format!("raise {chip} {FATAL}"));
    node.until("pods -l app=shares", "three that stay and three that wait", |listing| {
        let pods = listing["items"].as_array().cloned().unwrap_or_default();
        let waiting = pods.iter().filter(|pod| pod["spec"]["nodeName"].is_null());
        pods.len() == 6 && waiting.count() == 3
    });
    assert!(ready_pods(node, "app=shares", 3, "").iter().all(|(_, now)| *now != chip));
}

fn remove_workloads(node: &Node) {
    assert_eq!(embedded(&in_agent(node, "npu-agent status --json").into())["problems"], json!([]));
    node.sh("kubectl delete deployments,jobs --all --cascade=foreground");
}

#[test]
fn pods_leave_faulty_chips_within_their_budget_as_a_job_as_claims_and_as_shares() {
    let node = Node::bare();
    node.install_driver(SERVER);
    node.sh("ctr images tag localhost/busybox:lab docker.io/library/busybox:1.37");
    install(&node, "--set readinessGate=true,settings.evict-pods=true,settings.evict-delay=2s");
    node.allocatable(8);
    a_budget_holds_a_pod_that_has_left_its_service(&node);
    the_job_goes_on_without_counting_a_failure(&node);

    remove_workloads(&node);
    install(&node, "--reuse-values --set settings.dra=true");
    node.apply(example("dra/large-memory").split("---").next().unwrap());
    deploy(&node, "claims", 1, json!({"claims": [{"name": "npu"}]}));
    moves(&node, "app=claims", 1);

    remove_workloads(&node);
    node.sh("kubectl delete ds -n npu npu-agent --cascade=foreground
         rm -r /var/lib/npu-agent /usr/local/Ascend /dev/*davinci* /dev/devmm_svm /dev/hisi_hdc");
    node.install_driver("atlas-300v");
    install(&node, "--reuse-values --set settings.dra=false,settings.share-count=3");
    deploy(&node, "shares", 2, json!({"limits": {"huawei.com/Ascend310P": 1}}));
    moves(&node, "app=shares", 2);
    replacements_wait_on_a_full_node(&node);
}
