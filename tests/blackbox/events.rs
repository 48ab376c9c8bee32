//! Events, on an API server that forbids some requests.

use std::fs;

use nix::sys::signal::Signal;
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

#[tokio::test]
async fn events_that_wait_outlast_the_agent_and_stay_with_their_pod() {
    let (mut node, api) = node_with_a_job("/nothing").await;
    // The pod's UID is known once the pods have been listed, and an Event for it shows that.
    node.succeed("cordon 0").await;
    told(&api, &[("node", "NPUWithheld"), ("job-uid", "NPUWithheld")]).await;
    api.objects().written.clear();
    api.objects().forbidden.push("/events");
    node.blip(0, "80E18402").await;
    let file = node.path("state/events.json");
    eventually("the stored Events", async || {
        fs::read_to_string(&file).ok().filter(|stored| stored.contains("NPUWithheld"))
    })
    .await;
    node.stop(Signal::SIGKILL).await;
    api.change_pod("MODIFIED", "job", |pod| pod["metadata"]["uid"] = json!("successor"));
    api.objects().forbidden.clear();

    node.start(&["--node-name=node"]);
    let [faulty, held] = ["NPUFaulty", "NPUWithheld"];
    told(&api, &[("node", faulty), ("node", held), ("job-uid", faulty), ("job-uid", held)]).await;
    eventually("the file to go", async || (!file.exists()).then_some(())).await;
}

#[tokio::test]
async fn the_last_events_are_stored_when_the_agent_stops() {
    let mut node = Node::running(SERVER, &["--node-name=node", "--poll-interval=5s"]).await;
    let file = node.path("state/events.json");
    node.succeed("cordon 1").await;
    eventually("the first write", async || file.exists().then_some(())).await;
    node.succeed("cordon 2").await;
    node.stop(Signal::SIGTERM).await;
    assert!(fs::read_to_string(file).unwrap().contains("Ascend910-2"));
}
