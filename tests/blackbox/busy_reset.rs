//! `reset-when-busy`, on a server that resets as a whole. Chip 7 is the faulty one.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::allocation::allocate;
use crate::api_server::ApiServer;
use crate::node::*;
use crate::repair::{outcome, resets, waits_because};

const COMMON: [&str; 4] =
    ["--node-name=node", "--hot-reset", "--reset-idle=300ms", "--evict-delay=200ms"];
const HOLD: &str = "--reset-when-busy=hold";
const EVICT: [&str; 2] = ["--reset-when-busy=evict", "--evict-pods=true"];
const FREE_CHIPS: [u32; 6] = [2, 3, 4, 5, 6, 7];
const SLOT: &str = "npu-agent-eviction-0";

fn set_slot(api: &ApiServer, spec: serde_json::Value) {
    let lease = json!({"metadata": {"name": SLOT, "resourceVersion": "1"}, "spec": spec});
    api.objects().leases.insert(SLOT.to_owned(), lease);
}

fn start(node: &mut Node, flags: &[&str]) {
    node.start(&[&COMMON, &["--evict-limit=1"][..], flags].concat());
}

/// The pods `one` and `two` have chips 0 and 1. The cluster's limits let the node begin.
async fn busy(flags: &[&str]) -> (Node, ApiServer) {
    let mut node = Node::new(SERVER);
    let api = ApiServer::serve(&node).await;
    set_slot(&api, json!({}));
    api.run_replica(&node, "one", ASCEND910, &["Ascend910-0"]);
    api.run_replica(&node, "two", ASCEND910, &["Ascend910-1"]);
    node.remove_tool();
    start(&mut node, flags);
    node.unhealthy(&[]).await;
    node.mock("boot-time 200ms").await;
    (node, api)
}

#[tokio::test]
async fn a_held_group_takes_no_new_pod_and_is_reset_once_its_pods_have_ended() {
    let (node, api) = busy(&[HOLD]).await;
    node.mock("raise 7 80E18000").await;
    node.unhealthy(&FREE_CHIPS).await;
    waits_because(&node, 0, "to repair Ascend910-7: waiting for its group's pods to end").await;
    assert!(allocate(&node, &["Ascend910-2"]).await.is_err());
    let refusal = node.fail("reset 7").await;
    assert!(refusal.contains("default/one") && refusal.contains("default/two"), "{refusal}");

    api.remove_pod(&node, "one");
    node.unhealthy(&[0, 2, 3, 4, 5, 6, 7]).await;
    assert_eq!(resets(&node), []);
    api.remove_pod(&node, "two");
    outcome(&node, 7, "succeeded").await;
    node.unhealthy(&[]).await;

    let offers_of_chip_2: Vec<_> = node.history().iter().map(|list| !list.contains(&2)).collect();
    assert_eq!(offers_of_chip_2.chunk_by(|one, next| one == next).count(), 3, "withheld once");
    assert_eq!(api.objects().evictions.len(), 0);
}

#[tokio::test]
async fn pods_on_healthy_chips_are_evicted_only_once_all_of_them_may_go() {
    let (node, api) = busy(&EVICT).await;
    let annotate = |value: &str| {
        api.change_pod("MODIFIED", "two", |pod| {
            pod["metadata"]["annotations"] = json!({"npu-agent.io/evict": value});
        });
    };
    annotate("false");
    node.mock("raise 7 80E18000").await;
    waits_because(&node, 7, "pods are not evicted: pod default/two stays").await;
    node.polls(10).await;
    assert_eq!(api.objects().evictions.len(), 0);

    annotate("true");
    api.has_evicted(&["one", "two"]).await;
    // Their ids are out before kubelet frees them.
    node.unhealthy(&[0, 1, 2, 3, 4, 5, 6, 7]).await;
    api.remove_pod(&node, "one");
    api.remove_pod(&node, "two");
    outcome(&node, 7, "succeeded").await;
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn holds_that_time_out_offer_the_healthy_chips_again_and_stop_after_three() {
    let (mut node, _api) = busy(&[HOLD, "--reset-hold-timeout=200ms"]).await;
    node.mock("raise 7 80E18000").await;
    let gave_up = "gave up after 3 holds, and the last ended because the group was still busy";
    waits_because(&node, 7, gave_up).await;
    node.unhealthy(&[7]).await;

    node.stop(Signal::SIGTERM).await;
    assert_eq!(node.log().matches("no longer holding the chip's group").count(), 3);
    start(&mut node, &[HOLD]);
    waits_because(&node, 7, gave_up).await;
    node.unhealthy(&[7]).await;

    node.succeed("release 7").await;
    node.unhealthy(&FREE_CHIPS).await;
}

#[tokio::test]
async fn a_hold_survives_a_restart_and_ends_when_the_fault_clears() {
    let (mut node, api) = busy(&[HOLD]).await;
    node.mock("raise 7 80E18000").await;
    let began = node.reasons(2, &["resetting"]).await["chips"][2]["reasons"][0]["since"].clone();
    node.stop(Signal::SIGTERM).await;
    api.objects().leases.clear();
    start(&mut node, &[HOLD]);
    let status = node.reasons(2, &["resetting"]).await;
    assert_eq!(status["chips"][2]["reasons"][0]["since"], began);
    node.unhealthy(&FREE_CHIPS).await;
    assert!(node.history().iter().all(|list| list.contains(&2)), "{:?}", node.history());

    node.mock("clear 7").await;
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn without_a_permit_no_healthy_chip_is_withheld() {
    let (node, api) = busy(&EVICT).await;
    set_slot(&api, json!({"holderIdentity": "other", "renewTime": "2999-01-01T00:00:00.000000Z"}));
    node.mock("raise 7 80E18000").await;
    node.status_when("the limit's refusal", |status| {
        let reasons = status["chips"][7]["reasons"].to_string();
        reasons
            .split_once("the group is not held: ")
            .is_some_and(|(_, why)| why.contains("evict-limit"))
    })
    .await;
    node.polls(10).await;
    assert_eq!(node.history().concat(), [7]);
    assert_eq!(api.objects().evictions.len(), 0);
}

#[tokio::test]
async fn settings_that_could_never_hold_a_group_are_refused() {
    let node = Node::new(SERVER);
    for (flags, why) in [
        ("--reset-when-busy=hold --kubelet=false", "kubelet on"),
        ("--reset-when-busy=hold", "node-name"),
        ("--reset-when-busy=evict --node-name=node", "needs evict-pods"),
    ] {
        let refusal = node.fail(&format!("run {flags}")).await;
        assert!(refusal.contains(why), "{flags}: {refusal}");
    }
}
