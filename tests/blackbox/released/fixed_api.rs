//! An API server whose one node and one device report never change.

use std::time::Duration;

use axum::Router;
use axum::http::{Method, Uri};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::node::Node;

/// Writes the node's kubeconfig, and serves until the test ends. `report` is a ConfigMap's data.
pub async fn serve(node: &Node, node_object: Value, report: Value) {
    let metadata = json!({"namespace": "kube-system", "name": "mindx-dl-deviceinfo-node"});
    let config_map = json!({"metadata": metadata, "data": report});
    let routes = Router::new().fallback(move |method: Method, uri: Uri, body: String| async move {
        let query = uri.query().unwrap_or_default();
        if let Some(seconds) =
            query.split('&').find_map(|part| part.strip_prefix("timeoutSeconds="))
        {
            sleep(Duration::from_secs(seconds.parse().unwrap())).await;
            return String::new();
        }
        let wants_report = query.contains("deviceinfo") || query.contains("labelSelector");
        let items = match (method, uri.path().rsplit('/').next().unwrap()) {
            (Method::GET, "nodes") => vec![node_object],
            (Method::GET, "configmaps") if wants_report => vec![config_map],
            (Method::GET, _) => Vec::new(),
            (Method::PATCH, _) => return node_object.to_string(),
            _ => return body,
        };
        json!({"metadata": {"resourceVersion": "1"}, "items": items}).to_string()
    });
    let listener = node.api_listener().await;
    tokio::spawn(axum::serve(listener, routes).into_future());
}
