//! Kubelet lists pods by name alone, and the watch may show a name's earlier pod.

use serde_json::{Value, json};

use crate::node::*;
use crate::vnpu::volcano::Volcano;

fn holder(status: &Value, chip: usize) -> &Value {
    &status["chips"][chip]["pods"][0]["pod"]
}

/// Replaces the pod `job` with one that runs on chip 0. Only then does the watch show that the
/// first has finished, and it shows nothing more.
async fn replace_unseen(node: &Node, volcano: &Volcano) {
    let chip = json!({ASCEND910: "Ascend910-0"});
    volcano.admit(node, "job", (ASCEND910, 1), chip.clone()).await.unwrap();
    volcano.annotation("job", crate::vnpu::REAL).await;
    let api = &volcano.0;
    api.hold_watches_at(Some(api.version()));
    volcano.enter("job", "Succeeded");
    let finished = api.version();
    volcano.delete(node, "job");
    volcano.admit(node, "job", (ASCEND910, 1), chip).await.unwrap();
    api.hold_watches_at(Some(finished));
    eventually("the old news", async || api.is_watched_from(finished).then_some(())).await;
}

async fn running(flags: &[&str]) -> (Node, Volcano) {
    let mut node = Node::new(SERVER);
    let volcano = Volcano::serve(&node).await;
    node.start(flags);
    node.unhealthy(&[]).await;
    (node, volcano)
}

#[tokio::test]
async fn a_finished_pod_does_not_release_its_successors_chip() {
    let (node, volcano) = running(&["--node-name=node"]).await;
    replace_unseen(&node, &volcano).await;
    // This pod shows that kubelet has been asked since, and takes no Allocate call.
    node.kubelet.record("marker", ASCEND910, vec!["Ascend910-7".into()]);
    let status = node.status_when("a new listing", |status| holder(status, 7) == "marker").await;
    assert_eq!(holder(&status, 0), "job");

    // Kubelet goes on listing the successor when it has finished, as an old one does.
    volcano.0.hold_watches_at(None);
    volcano.enter("job", "Succeeded");
    node.status_when("a free chip", |status| holder(status, 0).is_null()).await;
}

#[tokio::test]
async fn a_released_name_holds_its_chip_again_after_an_allocation() {
    let (node, volcano) = running(&["--node-name=node"]).await;
    volcano.admit(&node, "job", (ASCEND910, 1), json!({})).await.unwrap();
    node.status_when("the pod", |status| holder(status, 0) == "job").await;
    volcano.enter("job", "Succeeded");
    node.status_when("a free chip", |status| holder(status, 0).is_null()).await;

    volcano.0.hold_watches_at(Some(volcano.0.version()));
    volcano.delete(&node, "job");
    volcano.admit(&node, "job", (ASCEND910, 1), json!({})).await.unwrap();
    node.status_when("the successor", |status| holder(status, 0) == "job").await;
}

#[tokio::test]
async fn under_volcano_a_successors_chip_is_not_given_to_another_pod() {
    let (node, volcano) = running(&VOLCANO).await;
    // The watch shows this pod, so its admission asks the API server nothing.
    volcano.bind("other", (ASCEND910, 1), json!({ASCEND910: "Ascend910-0"}));
    replace_unseen(&node, &volcano).await;
    node.kubelet.record("other", ASCEND910, Vec::new());
    let refusal = node.kubelet.admit("other", ASCEND910, 1).await.unwrap_err();
    assert!(refusal.message().contains("Ascend910-0 is held by pod default/job"), "{refusal}");
}
