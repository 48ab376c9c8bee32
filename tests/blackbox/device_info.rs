//! When the device-info ConfigMap is written although its lists have not changed.

use serde_json::{Value, json};

use crate::api_server::ApiServer;
use crate::node::*;

/// The `DeviceInfo` of each write so far.
fn reports(api: &ApiServer) -> Vec<Value> {
    let report = |written: &Value| {
        let text = written["data"]["DeviceInfoCfg"].as_str()?;
        Some(serde_json::from_str::<Value>(text).unwrap()["DeviceInfo"].take())
    };
    api.objects().written.iter().filter_map(report).collect()
}

/// Waits for `count` writes, and checks that they differ only in a rising `UpdateTime`.
async fn refreshed(api: &ApiServer, count: usize) {
    let written = eventually(&format!("{count} writes"), async || {
        Some(reports(api)).filter(|written| written.len() >= count)
    })
    .await;
    for pair in written.windows(2) {
        assert_eq!(pair[0]["DeviceList"], pair[1]["DeviceList"]);
        assert!(pair[0]["UpdateTime"].as_i64() < pair[1]["UpdateTime"].as_i64());
    }
}

fn add_pod(api: &ApiServer, name: &str, resource: &str, phase: &str) {
    api.change_pod("ADDED", name, |pod| {
        *pod = json!({
            "metadata": {"namespace": "default", "name": name, "uid": name},
            "spec": {"containers": [{"name": "main", "resources": {"limits": {resource: "1"}}}]},
            "status": {"phase": phase},
        });
    });
}

#[tokio::test]
async fn update_time_rises_when_an_npu_pod_ends_and_for_no_other_pod() {
    let mut node = Node::new(SERVER);
    let api = ApiServer::serve(&node).await;
    node.start(&["--node-name=node"]);
    refreshed(&api, 1).await;

    add_pod(&api, "waiting", ASCEND910, "Pending");
    add_pod(&api, "refused", ASCEND910, "Failed");
    refreshed(&api, 2).await;
    api.change_pod("DELETED", "waiting", |_| {});
    refreshed(&api, 3).await;

    add_pod(&api, "other", "example.com/gpu", "Failed");
    api.change_pod("DELETED", "refused", |_| {});
    // Longer than the pause between two writes.
    node.polls(30).await;
    assert_eq!(reports(&api).len(), 3);
}

#[tokio::test]
async fn under_volcano_update_time_rises_every_300_polls() {
    let mut node = Node::new(SERVER);
    let api = ApiServer::serve(&node).await;
    node.start(&["--volcano", "--node-name=node", "--poll-interval=10ms"]);
    refreshed(&api, 2).await;
}
