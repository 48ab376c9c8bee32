//! The cluster-wide limits on eviction, with 20 agents against one real API server.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::many_agents::{Agents, node_name};
use crate::chart::CHART;
use crate::lab::{Lab, eventually};

const NODES: usize = 20;
const LIMIT: usize = 3;
const FATAL: &str = "raise 0 80E18402";
const AT_THE_LIMIT: &str = "evict-limit is reached";
const TOO_MANY: &str = "may be a false alarm";

#[test]
fn twenty_agents_keep_the_limits_with_no_controller() {
    let lab = &Lab::up();
    lab.sh(&format!(
        "helm install npu-agent '{CHART}' -n npu --create-namespace \
         --set settings.evict-pods=true,nodeSelector.no=node"
    ));
    let agents = &mut Agents::start(lab, NODES);
    faulty_nodes_are(lab, 0, NODES);

    e2_a_new_code_on_every_node_stops_at_the_limit(lab, agents);
    e9_blocked_nodes_hold_nobody_up(lab, agents);
    none_evicts_while_over_a_fifth_are_faulty(lab, agents);
    let waiting = three_of_four_evict_and_an_upgrade_frees_no_slot(lab, agents);
    e8_a_dead_holders_slot_expires(lab, agents, waiting);
}

fn faulty_nodes_are(lab: &Lab, faulty: usize, total: usize) {
    let label = "npu-agent.io/work-must-leave";
    lab.until(&format!("nodes -l {label}"), &format!("{faulty} of {total} faulty"), |nodes| {
        let nodes = nodes["items"].as_array().cloned().unwrap_or_default();
        let is_faulty = |node: &&Value| node["metadata"]["labels"][label] == "true";
        nodes.len() == total && nodes.iter().filter(is_faulty).count() == faulty
    });
}

fn slots(lab: &Lab) -> Vec<Value> {
    lab.get("leases -n npu")["items"].as_array().unwrap().clone()
}

fn holders(lab: &Lab) -> BTreeSet<String> {
    let holder = |slot: &Value| Some(slot["spec"]["holderIdentity"].as_str()?.to_owned());
    slots(lab).iter().filter_map(holder).collect()
}

fn names(nodes: &[usize]) -> BTreeSet<String> {
    nodes.iter().copied().map(node_name).collect()
}

/// Stands in for the six minutes after which a slot expires.
fn age(lab: &Lab, slot: &Value) {
    let past = "2026-01-01T00:00:00.000000Z";
    let patch = json!({"spec": {"acquireTime": past, "renewTime": past}});
    lab.sh(&format!("kubectl patch lease -n npu {} -p '{patch}'", slot["metadata"]["name"]));
}

fn start_afresh(lab: &Lab, agents: &Agents, groups: &[&str]) {
    groups.iter().for_each(|group| agents.remove_pods(group));
    (0..NODES).for_each(|node| agents.mock(node, "mend"));
    faulty_nodes_are(lab, 0, NODES);
    lab.sh(r#"kubectl patch -n npu $(kubectl get leases -n npu -o name) -p '{"spec": {"holderIdentity": null}}'"#);
}

fn e2_a_new_code_on_every_node_stops_at_the_limit(lab: &Lab, agents: &Agents) {
    let all = Vec::from_iter(0..NODES);
    agents.add_pods("everywhere", &all);
    all.iter().for_each(|node| agents.mock(*node, "raise 0 8FFFFFF0 --severity=major"));
    faulty_nodes_are(lab, NODES, NODES);
    for node in all {
        eventually("an eviction or a refusal", || {
            let is_refused = agents.says(node, TOO_MANY) || agents.says(node, AT_THE_LIMIT);
            (is_refused || agents.evicted("everywhere").contains(&node)).then_some(())
        });
    }
    let evicted = agents.evicted("everywhere");
    assert!(evicted.len() <= LIMIT, "{evicted:?}");
    start_afresh(lab, agents, &["everywhere"]);
}

fn e9_blocked_nodes_hold_nobody_up(lab: &Lab, agents: &Agents) {
    let blocked = [0, 1, 2];
    agents.add_pods("blocked", &blocked);
    agents.add_pods("free", &[3]);
    lab.sh(
        "kubectl create poddisruptionbudget keep-all --selector=group=blocked --min-available=3",
    );
    lab.until("pdb/keep-all", "its status", |budget| budget["status"]["expectedPods"] == 3);
    for node in blocked {
        agents.mock(node, FATAL);
        eventually("the budget's name", || agents.says(node, "keep-all").then_some(()));
    }
    agents.mock(3, FATAL);
    eventually("the fourth node's eviction", || (agents.evicted("free") == [3]).then_some(()));
    assert_eq!(holders(lab), names(&[3]));
    assert_eq!(agents.evicted("blocked"), [0; 0]);
    start_afresh(lab, agents, &["blocked", "free"]);
}

/// The pods come last, so that no node can begin before all five faults are known.
fn none_evicts_while_over_a_fifth_are_faulty(lab: &Lab, agents: &Agents) {
    (10..15).for_each(|node| agents.mock(node, FATAL));
    faulty_nodes_are(lab, 5, NODES);
    agents.add_pods("faulty", &[10, 11, 12, 13]);
    agents.add_pods("healthy", &[15, 16]);
    for node in 10..14 {
        eventually("the count", || agents.says(node, "5 of 20 NPU nodes").then_some(()));
    }
    eventually("free slots", || holders(lab).is_empty().then_some(()));
    assert_eq!(agents.evicted("faulty"), [0; 0]);
}

/// Returns the node that has to wait.
fn three_of_four_evict_and_an_upgrade_frees_no_slot(lab: &Lab, agents: &mut Agents) -> usize {
    agents.mock(14, "mend");
    let evicted = eventually("three evictions", || {
        Some(agents.evicted("faulty")).filter(|evicted| evicted.len() >= LIMIT)
    });
    assert_eq!(evicted.len(), LIMIT);
    let waiting = (10..14).find(|node| !evicted.contains(node)).unwrap();
    eventually("the limit", || agents.says(waiting, AT_THE_LIMIT).then_some(()));

    lab.sh(&format!("helm upgrade npu-agent '{CHART}' -n npu --reuse-values --set podLabels.a=b"));
    for node in [evicted[0], waiting] {
        agents.stop(node);
        agents.run(node);
    }
    eventually("the limit again", || agents.says(waiting, AT_THE_LIMIT).then_some(()));
    assert_eq!(holders(lab), names(&evicted));
    assert_eq!(agents.evicted("faulty"), evicted);
    waiting
}

fn e8_a_dead_holders_slot_expires(lab: &Lab, agents: &mut Agents, waiting: usize) {
    let holder = agents.evicted("faulty")[0];
    agents.stop(holder);
    lab.sh(&format!("kubectl delete node {}", node_name(holder)));
    let is_its_slot = |slot: &Value| slot["spec"]["holderIdentity"] == node_name(holder);
    age(lab, &slots(lab).into_iter().find(is_its_slot).unwrap());
    eventually("the last eviction", || agents.evicted("faulty").contains(&waiting).then_some(()));
    assert!(holders(lab).contains(&node_name(waiting)));
    assert_eq!(agents.evicted("healthy"), [0; 0]);
}
