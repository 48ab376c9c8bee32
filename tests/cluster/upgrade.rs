//! A release of the first chart is upgraded, gains pools, and then gets other releases beside it.

use std::fs;

use serde_json::{Value, json};

use crate::chart::CHART;
use crate::lab::{REPOSITORY, eventually};
use crate::node::*;

const FIRST_RELEASE: &str = "c195f74e32a19eae5091533415c99077e87861a3";
const CANARY: &str = "npu-agent-pool-canary";
const POOLS: &str = "pools:
  inference:
    nodeSelector: {chip: [310p, 310b]}
    settings: {share-count: 4}
  canary:
    nodeSelector: {canary: 'true'}
    priority: 1
    settings: {dra: true, hot-reset: true, policy: {levels: {'80E00209': SeparateNPU}}}
";

/// Puts the first release's chart in the lab's folder `released`. It needs the repository's history.
pub fn unpack_released_chart(node: &Node) {
    node.sh(&format!(
        "mkdir released
         git -C '{REPOSITORY}' archive {FIRST_RELEASE}:deploy/helm/npu-agent | tar -xC released"
    ));
}

#[test]
fn an_old_release_keeps_its_objects_and_gains_pools_and_neighbours() {
    let node = &Node::bare();
    node.install_driver(SERVER);
    unpack_released_chart(node);
    node.sh("helm install old ./released -n npu --create-namespace --set settings.log-format=json");
    eventually("a cordon", || run_in(node, "npu-agent", "cordon 3").ok());
    node.allocatable(7);
    let mut job = pod("survivor", 1);
    job["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    let job = Node::incarnation(&node.run(&job));

    let objects =
        "kubectl get -f objects.yaml -o custom-columns=:kind,:metadata.name,:metadata.uid";
    let before = node.sh(&format!("helm get manifest old -n npu >objects.yaml; {objects}"));
    fs::write(node.scratch("pools.yaml"), POOLS).unwrap();
    node.sh(&format!(
        "helm upgrade old '{CHART}' -n npu --reuse-values --dry-run=server
         helm upgrade old '{CHART}' -n npu --reuse-values -f pools.yaml"
    ));
    assert_eq!(node.sh(objects), before);

    each_node_gets_one_pod(node);
    the_node_moves_to_a_pool_with_its_state(node);
    other_releases_get_names_of_their_own_and_wait_for_the_node(node);
    assert_eq!(Node::incarnation(&node.get("pod/survivor")), job);
}

fn run_in(node: &Node, daemon_set: &str, line: &str) -> Result<String, String> {
    node.try_sh(&format!("kubectl exec -n npu ds/{daemon_set} -- npu-agent {line}"))
}

/// Waits until the agents' pods are these, each as its node and its pool.
fn pods_are(node: &Node, expected: &[(&str, &str)]) {
    // The DaemonSet controller names a pod's node here, also where no kubelet will run it.
    const NODE: &str = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution\
                        /nodeSelectorTerms/0/matchFields/0/values/0";
    node.until("pods -n npu", &format!("{expected:?}"), |pods| {
        let mut found = Vec::from_iter(pods["items"].as_array().unwrap().iter().map(|pod| {
            let pool = pod["metadata"]["labels"]["npu-agent.io/pool"].as_str();
            (pod.pointer(NODE).unwrap().as_str().unwrap(), pool.unwrap_or_default())
        }));
        found.sort_unstable();
        found == expected
    });
}

fn each_node_gets_one_pod(node: &Node) {
    let nodes = [
        ("both", json!({"chip": "310p", "canary": "true"})),
        ("neither", json!({"chip": "910b", "canary": "false"})),
        ("one", json!({"chip": "310b"})),
    ]
    .map(|(name, mut labels)| {
        labels["kubernetes.io/os"] = json!("linux");
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}})
    });
    // Nodes that are never ready would hold up the rollout.
    pods_are(node, &[("lab", "default")]);
    node.apply(&json!({"apiVersion": "v1", "kind": "List", "items": nodes}).to_string());
    pods_are(
        node,
        &[("both", "canary"), ("lab", "default"), ("neither", "default"), ("one", "inference")],
    );
    node.sh("kubectl delete node both neither one");
}

fn the_node_moves_to_a_pool_with_its_state(node: &Node) {
    let level = |daemon_set| {
        eventually("an agent that answers", || {
            run_in(node, daemon_set, "status").ok()?;
            run_in(node, daemon_set, "explain 80E00209").ok()
        })
    };
    assert!(!level("npu-agent").contains("SeparateNPU"));
    node.sh("kubectl label node lab canary=true");
    pods_are(node, &[("lab", "canary")]);
    assert!(level(CANARY).contains("SeparateNPU"));

    // Only the pool's role and admission policy allow this. The job's chip and the cordoned one are left out.
    node.until("resourceslices", "six chips", |slices| {
        slices["items"][0]["spec"]["devices"].as_array().is_some_and(|chips| chips.len() == 6)
    });
    let status = embedded(&json!(run_in(node, CANARY, "status --json").unwrap()));
    assert_eq!(status["chips"][3]["reasons"][0]["kind"], "cordon", "{status}");
    assert_eq!(status["problems"], json!([]));
}

fn other_releases_get_names_of_their_own_and_wait_for_the_node(node: &Node) {
    let holder = node.get("pods -n npu")["items"][0]["metadata"]["name"].clone();
    node.sh(&format!(
        "helm install second '{CHART}' -n npu --set settings.dra=true
         helm install second '{CHART}' -n other --create-namespace --set mock=true"
    ));
    for (namespace, words) in [
        ("npu", format!("on {} holds", holder.as_str().unwrap())),
        ("other", "waiting for another agent on this node".to_owned()),
    ] {
        eventually(&words, || {
            let log = node.try_sh(&format!("kubectl logs -n {namespace} ds/npu-agent-second"));
            log.ok()?.contains(&words).then_some(())
        });
    }

    // Without the first release, the second keeps its name and the classes that they shared.
    node.sh(&format!(
        "helm uninstall second -n other
         helm uninstall old -n npu
         helm upgrade second '{CHART}' -n npu --reuse-values
         kubectl get deviceclass npu.huawei.com vnpu.huawei.com"
    ));
    assert_eq!(node.get("-n npu ds/npu-agent"), Value::Null);
    eventually("the state in the second release", || {
        let status = embedded(&json!(run_in(node, "npu-agent-second", "status --json").ok()?));
        (status["chips"][3]["reasons"][0]["kind"] == "cordon").then_some(())
    });
}
