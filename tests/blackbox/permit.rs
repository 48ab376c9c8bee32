//! The cluster's limits, as one agent meets them. A cluster test has 20 agents and a real server.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::api_server::{ApiServer, Flaws};
use crate::eviction::{Cluster, add_slot};
use crate::node::*;

const SLOT: &str = "npu-agent-eviction-0";

fn slot(cluster: &Cluster) -> Value {
    cluster.api.objects().leases[SLOT].clone()
}

async fn is_held(cluster: &Cluster, hold: &str, words: &str) {
    let is_that_hold = |status: &Value| {
        let mut evictions = status["evictions"].as_array().into_iter().flatten();
        evictions.any(|entry| entry["hold"] == hold && entry["detail"].to_string().contains(words))
    };
    cluster.node.status_when(words, is_that_hold).await;
    assert!(!cluster.api.objects().evicted.contains(&"web".to_owned()));
}

#[tokio::test]
async fn a_node_that_cannot_tell_does_not_evict_and_says_why() {
    let mut cluster = Cluster::with_pods(&["web"]).await;
    cluster.api.objects().leases.clear();
    cluster.api.objects().forbidden.push("/leases");
    cluster.start(&[]).await;
    cluster.node.polls(5).await;
    assert!(cluster.api.objects().refused.is_empty(), "a healthy node asks for no slot");

    cluster.raise(0).await;
    is_held(&cluster, "limit-unknown", "cannot read the eviction slots").await;
    cluster.api.objects().forbidden = vec![SLOT];
    is_held(&cluster, "limit-unknown", "kube-system/npu-agent-eviction-0").await;
    add_slot(&cluster.api);
    is_held(&cluster, "limit-unknown", "cannot write an eviction slot").await;
    cluster.api.objects().forbidden.clear();
    cluster.api.has_evicted(&["web"]).await;
    assert_eq!(slot(&cluster)["spec"]["holderIdentity"], "node");
}

#[tokio::test]
async fn a_slot_expires_by_the_api_servers_clock() {
    let node = Node::new(SERVER);
    let api = ApiServer::flawed(&node, Flaws { seconds_ahead: -3600, ..Flaws::default() }).await;
    let mut cluster = Cluster { node, api };
    add_slot(&cluster.api);
    let api = cluster.api.clone();
    let was_taken = |minutes_ago: i64| {
        let time = Timestamp::now() - SignedDuration::from_mins(60 + minutes_ago);
        let spec = json!({"holderIdentity": "other", "renewTime": format!("{time:.6}")});
        api.objects().leases.get_mut(SLOT).unwrap()["spec"] = spec;
    };
    was_taken(0);
    cluster.api.run_replica(&cluster.node, "web", ASCEND910, &["Ascend910-0"]);
    cluster.start(&[]).await;
    cluster.raise(0).await;
    is_held(&cluster, "limit", "held, by other").await;
    was_taken(7);
    cluster.api.has_evicted(&["web"]).await;
}

#[tokio::test]
async fn a_node_that_finds_too_many_others_faulty_gives_its_slot_back_with_the_count() {
    let mut cluster = Cluster::with_pods(&["web"]).await;
    // This server ignores selectors, so every node counts as faulty.
    cluster.api.objects().other_nodes = vec![json!({"metadata": {"name": "other"}}); 4];
    cluster.start(&[]).await;
    cluster.raise(0).await;
    is_held(&cluster, "too-many-nodes", "false alarm").await;
    eventually("a free slot with the count", async || {
        let slot = slot(&cluster);
        let count = &slot["metadata"]["annotations"]["npu-agent.io/too-many-nodes"];
        (slot["spec"]["holderIdentity"].is_null() && count.is_string()).then_some(())
    })
    .await;
    cluster.api.objects().other_nodes.clear();
    cluster.api.has_evicted(&["web"]).await;
}

#[tokio::test]
async fn a_node_that_has_begun_stops_when_too_many_are_faulty_and_keeps_its_slot() {
    let mut cluster = Cluster::with_pods(&["web", "first"]).await;
    cluster.start(&[]).await;
    cluster.raise(1).await;
    cluster.api.has_evicted(&["first"]).await;
    cluster.api.objects().other_nodes = vec![json!({"metadata": {"name": "other"}}); 4];
    // A grant that is still in force is refreshed, or ends, within these polls.
    cluster.node.polls(10).await;
    cluster.raise(0).await;
    is_held(&cluster, "too-many-nodes", "false alarm").await;
    assert_eq!(slot(&cluster)["spec"]["holderIdentity"], "node");
    cluster.api.objects().other_nodes.clear();
    cluster.api.has_evicted(&["first", "web"]).await;
}
