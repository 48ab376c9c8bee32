//! The Events on the node and on its pods.

use std::fs;

use serde_json::json;

use super::facts::{self, Facts};
use super::golden;
use crate::api_server::ApiServer;
use crate::node::*;

#[tokio::test]
async fn events_keep_their_reasons_and_types() {
    let mut node = Node::new(SERVER);
    let api = ApiServer::serve(&node).await;
    let metadata = json!({"namespace": "default", "name": "job", "uid": "job-uid"});
    api.change_pod("ADDED", "job", |pod| *pod = json!({"metadata": metadata}));
    let chips = (0..3).map(|chip| format!("Ascend910-{chip}")).collect();
    node.kubelet.record("job", ASCEND910, chips);
    // At its usual level, a link that is down leaves the network healthy for a while.
    fs::write(node.path("settings.yaml"), "policy: {levels: {81078603: SubHealthFault}}").unwrap();
    node.start(&["--node-name=node", "--config=settings.yaml"]);
    node.status_when("the pod", |status| status["chips"][0]["pods"][0].is_object()).await;

    let observe = async || {
        let mut facts = Facts::new();
        for event in &api.objects().written {
            if let Some(object) = event.get("involvedObject") {
                let (reason, severity) = (&event["reason"], &event["type"]);
                facts.insert(format!("{reason} is a {severity} on a {}", object["kind"]));
                facts.extend(facts::of_json(event, &["component"]));
            }
        }
        facts
    };
    node.succeed("cordon 0").await;
    eventually("the cordon's Event", async || observe().await.pop_first()).await;
    node.succeed("uncordon 0").await;
    node.mock("raise 1 80E18402").await;
    node.mock("link 2 down").await;
    golden::check("events.txt", observe).await;
}
