//! Pods that the agent evicts, holds back or keeps out of their Service.

use serde_json::{Value, json};

use super::cluster::*;

const GROUNDS: &str = "Ascend910-1 is faulty (80E18402: HBM: 64 rows retired)";

fn job(changes: Value) -> Value {
    merged(running("job", "a", &[0, 1]), changes)
}

fn faulty_node() -> Value {
    with_fault(node("a", json!({})), 1)
}

fn warned() -> Value {
    let ending =
        "Kubelet will not evict this pod; npu-agent will, unless a later Event says why not";
    event("NPUFaulty", &format!("Ascend910-1: {FAULT}. {ending}"), 1)
}

fn held(name: &str, why: &str) -> Value {
    event("NPUEvictionHeld", &format!("{GROUNDS}. This pod is not evicted ({name}): {why}"), 2)
}

#[tokio::test]
async fn the_advice_follows_an_eviction_from_the_fault_to_the_pods_end() {
    why([job(json!({})), faulty_node(), warned()])
        .await
        .has_causes(&["chip-faulty"])
        .says("The agent evicts the pod once the fault has lasted");

    let budget = held("budget", "the PodDisruptionBudget web does not allow it");
    why([job(json!({})), faulty_node(), warned(), budget.clone()])
        .await
        .has_causes(&["chip-faulty", "eviction-held"])
        .says("has not evicted it: the PodDisruptionBudget web")
        .says("Loosen the budget");

    let evicted = event("NPUEvicted", &format!("{GROUNDS}. npu-agent has evicted this pod"), 3);
    let leaving = job(json!({"metadata": {"deletionTimestamp": "2026-01-01T00:04:00Z"}}));
    why([leaving, faulty_node(), warned(), budget, evicted.clone()])
        .await
        .has_causes(&["chip-faulty", "evicted"])
        .says("The pod is leaving the chip");
    why([warned(), evicted])
        .await
        .has_causes(&["deleted", "evicted"])
        .says(&format!("NPUEvicted: {GROUNDS}"));
}

#[tokio::test]
async fn a_hold_ends_with_its_fault() {
    let fit = event("NPUFit", "Ascend910-1 is fit again", 3);
    why([job(json!({})), node("a", json!({})), warned(), held("limit", "three nodes"), fit])
        .await
        .has_causes(&[])
        .says("NPUEvictionHeld");
}

#[tokio::test]
async fn a_readiness_gate_that_nothing_sets() {
    let gate = "npu-agent.io/chips-healthy";
    let gated = job(json!({"spec": {"readinessGates": [{"conditionType": gate}]}}));
    why([gated.clone(), node("a", json!({}))])
        .await
        .has_causes(&["gate-unset"])
        .says("readinessGate");
    let set = merged(gated, json!({"status": {"conditions": [{"type": gate, "status": "True"}]}}));
    why([set, node("a", json!({}))]).await.has_causes(&[]);
}
