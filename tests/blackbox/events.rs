//! Events, on an API server that forbids some requests.

use serde_json::{Value, json};

use crate::api_server::ApiServer;
use crate::node::*;

/// Chip 0 is held by the pod `job`. At this pace a refusal is doubted for six seconds.
async fn node_with_a_job(forbidden: &'static str) -> (Node, ApiServer) {
    let mut node = Node::new(SERVER);
    let api = ApiServer::serve(&node).await;
    api.objects().forbidden.push(forbidden);
    let metadata = json!({"namespace": "default", "name": "job", "uid": "job-uid"});
    api.change_pod("ADDED", "job", |pod| *pod = json!({"metadata": metadata}));
    node.kubelet.record("job", ASCEND910, vec!["Ascend910-0".into()]);
    node.start(&["--node-name=node", "--poll-interval=200ms"]);
    node.status_when("the pod", |status| status["chips"][0]["pods"][0].is_object()).await;
    (node, api)
}

/// Waits until these are all the Events, each as its object's UID and its reason.
async fn told(api: &ApiServer, expected: &[(&str, &str)]) {
    let brief = |event: &Value| {
        event.get("involvedObject").map(|object| json!([object["uid"], event["reason"]]))
    };
    eventually(&format!("the Events {expected:?}"), async || {
        let events: Value = api.objects().written.iter().filter_map(brief).collect();
        (events == json!(expected)).then_some(())
    })
    .await;
}

#[tokio::test]
async fn n3_events_outlast_the_refusals_of_a_starting_api_server() {
    let (node, api) = node_with_a_job("/events").await;
    node.succeed("cordon 0").await;
    eventually("two refusals", async || (api.objects().refused.len() >= 2).then_some(())).await;
    node.succeed("uncordon 0").await;
    api.objects().forbidden.clear();
    let [withheld, fit] = ["NPUWithheld", "NPUFit"];
    told(&api, &[("node", withheld), ("node", fit), ("job-uid", withheld), ("job-uid", fit)]).await;
}

#[tokio::test]
async fn a_lasting_refusal_is_believed_for_all_that_wait() {
    let (node, api) = node_with_a_job("/events").await;
    node.succeed("cordon 0").await;
    // Ten are doubted. Then the node's Event and the pod's are tried once each.
    eventually("the last refusal", async || (api.objects().refused.len() == 12).then_some(()))
        .await;
    api.objects().forbidden.clear();
    node.succeed("cordon 1").await;
    told(&api, &[("node", "NPUWithheld")]).await;
}

#[tokio::test]
async fn a_pods_event_waits_for_its_uid_and_the_nodes_do_not() {
    let (node, api) = node_with_a_job("/pods").await;
    let withheld = ("node", "NPUWithheld");
    node.succeed("cordon 0").await;
    told(&api, &[withheld]).await;
    node.succeed("cordon 1").await;
    told(&api, &[withheld, withheld]).await;
    api.objects().forbidden.clear();
    told(&api, &[withheld, withheld, ("job-uid", "NPUWithheld")]).await;
}
