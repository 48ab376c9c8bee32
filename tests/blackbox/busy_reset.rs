//! `reset-when-busy`, mostly on a server that resets as a whole, with chip 7 as the faulty one.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::allocation::allocate;
use crate::api_server::ApiServer;
use crate::dra;
use crate::eviction::{Cluster, add_slot};
use crate::node::*;
use crate::repair::{outcome, resets, waits_because};
use crate::vnpu::volcano::Volcano;

const COMMON: [&str; 4] =
    ["--node-name=node", "--hot-reset", "--reset-idle=300ms", "--evict-delay=200ms"];
const HOLD: &str = "--reset-when-busy=hold";
const EVICT: [&str; 2] = ["--reset-when-busy=evict", "--evict-pods=true"];
const FREE_CHIPS: [u32; 6] = [2, 3, 4, 5, 6, 7];
const SLOT: &str = "npu-agent-eviction-0";
/// Chips 0 and 1 are one card, and so one reset group.
const DUO: &str = "atlas-300i-duo";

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
    let gave_up = "gave up after 3 attempts to empty the group, and the last ended because the group was still busy";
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
            .split_once("the group is not being emptied: ")
            .is_some_and(|(_, why)| why.contains("evict-limit"))
    })
    .await;
    node.polls(10).await;
    assert_eq!(node.history().concat(), [7]);
    assert_eq!(api.objects().evictions.len(), 0);
}

#[tokio::test]
async fn under_volcano_a_server_with_dynamic_vnpus_is_emptied_and_offers_no_core_meanwhile() {
    const CORES: &str = "huawei.com/npu-core";
    let mut cluster = Cluster::new(SERVER).await;
    cluster.start(&[&COMMON[1..], &EVICT, &["--volcano", "--dynamic-vnpu"]].concat()).await;
    let (node, api) = (&cluster.node, &cluster.api);
    let volcano = Volcano(api.clone());
    let on =
        |chip: u32| json!({CORES: format!("{chip}-vir05_1c_16g"), "npu-agent.io/evict": "true"});
    node.offers(CORES, 160).await;
    node.mock("boot-time 200ms").await;
    volcano.admit(node, "web", (CORES, 5), on(0)).await.unwrap();

    node.mock("raise 7 80E18000").await;
    api.has_evicted(&["web"]).await;
    node.offers(CORES, 0).await;
    volcano.delete(node, "web");
    outcome(node, 7, "succeeded").await;
    node.offers(CORES, 160).await;
}

#[tokio::test]
async fn a_group_with_a_static_vnpu_is_not_held() {
    let mut cluster = Cluster::new(DUO).await;
    cluster.node.mock("make-vnpu 0 vir02").await;
    cluster.start(&[&COMMON[1..], &[HOLD]].concat()).await;
    cluster.node.mock("raise 1 80E18000").await;
    let why = "has the vNPU Ascend310P-2c-100-0; the group is not being emptied: the reset could not follow";
    waits_because(&cluster.node, 1, why).await;
}

#[tokio::test]
async fn under_dra_the_group_leaves_the_slices_and_prepares_no_new_claim() {
    let mut claims = dra::Cluster::new(SERVER).await;
    add_slot(&claims.api);
    claims.start(&[&COMMON[1..], &EVICT].concat()).await;
    claims.node.mock("boot-time 200ms").await;
    claims.allocate("web", &["ascend910-0"], json!([]));
    claims.allocate("late", &["ascend910-1"], json!([]));
    claims.prepare(dra::claim("web")).await.unwrap();
    claims.node.kubelet.record_claim("web", "npu.huawei.com", "node", &["ascend910-0"]);
    claims.api.add_replica("web", |pod| {
        pod["spec"]["resourceClaims"] =
            json!([{"name": "npu", "resourceClaimTemplateName": "npu"}]);
    });

    claims.node.mock("raise 7 80E18000").await;
    claims.api.has_evicted(&["web"]).await;
    claims.listed("").await;
    let refusal = claims.prepare(dra::claim("late")).await.unwrap_err();
    assert!(refusal.contains("to repair Ascend910-7"), "{refusal}");
    claims.unprepare("web").await;
    claims.api.remove_pod(&claims.node, "web");
    outcome(&claims.node, 7, "succeeded").await;
    claims.listed("0 1 2 3 4 5 6 7").await;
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
