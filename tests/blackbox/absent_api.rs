//! An API server that is away or never answers. The tests in `tests/cluster` have a real one.

use tokio::net::TcpListener;

use crate::allocation::allocate;
use crate::node::*;

/// The listener accepts nothing, so requests to it hang.
async fn with_stalled_api(flags: &[&str]) -> (Node, TcpListener) {
    let mut node = Node::new(SERVER);
    let listener = node.api_listener().await;
    node.start(flags);
    node.unhealthy(&[]).await;
    (node, listener)
}

#[tokio::test]
async fn n3_kubelet_is_served_while_the_api_server_stalls_and_then_refuses() {
    let (node, listener) = with_stalled_api(&["--node-name=node"]).await;
    node.blip(1, "80E18000").await;
    assert_eq!(node.admit("job", 2).await, [0, 1]);
    drop(listener);
    node.problem("API server, watch pods").await;
    node.mock("raise 5 80E18402").await;
    node.unhealthy(&[5]).await;
    node.ready().await;
    assert!(node.metrics().await.node("npu_agent_api_errors_total") > Some(0.0));
    assert!(!node.log().contains("ERROR"), "an outage is not logged again at each retry");
}

#[tokio::test]
async fn under_volcano_an_unseen_pod_is_refused_and_the_whole_node_needs_no_look_up() {
    let (node, _listener) = with_stalled_api(&VOLCANO).await;
    node.kubelet.record("unseen", ASCEND910, Vec::new());
    let refusal = allocate(&node, &["Ascend910-0"]).await.unwrap_err();
    assert_eq!(
        refusal.message(),
        "not get valid pod: the pod that kubelet is admitting has not been seen"
    );
    assert_eq!(node.admit("all", 8).await, [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[tokio::test]
async fn under_volcano_a_held_chip_stays_healthy_at_kubelet_until_its_pod_has_gone() {
    let (node, _listener) = with_stalled_api(&VOLCANO).await;
    node.kubelet.record("job", ASCEND910, vec!["Ascend910-0".into(), "Ascend910-1".into()]);
    node.status_when("the pod", |status| status["chips"][0]["pods"][0].is_object()).await;
    node.succeed("cordon 0").await;
    node.mock("raise 1 80E18402").await;
    node.unhealthy(&[1]).await;
    node.kubelet.remove("job");
    node.unhealthy(&[0, 1]).await;
}
