//! An API server on loopback with claims and slices. Its watches stay silent.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use serde_json::{Value, json};

use crate::node::Node;

#[derive(Default)]
pub struct Objects {
    /// By name, in any namespace.
    pub claims: BTreeMap<String, Value>,
    pub slices: BTreeMap<String, Value>,
    pub slice_writes: usize,
    /// The body of every request that had one.
    pub written: Vec<Value>,
}

#[derive(Clone, Default)]
pub struct ApiServer(Arc<Mutex<Objects>>);

impl ApiServer {
    /// Writes the node's kubeconfig, and serves until the test ends.
    pub async fn serve(node: &Node) -> Self {
        let listener = node.api_listener().await;
        let this = Self::default();
        let shared = this.clone();
        let routes = Router::new().fallback(move |method, uri: Uri, body: String| async move {
            if uri.query().is_some_and(|query| query.contains("watch=true")) {
                std::future::pending::<()>().await;
            }
            let missing = json!({"status": "Failure", "reason": "NotFound", "code": 404});
            match shared.answer(method, uri.path(), &body) {
                Some(answer) => (StatusCode::OK, answer.to_string()),
                None => (StatusCode::NOT_FOUND, missing.to_string()),
            }
        });
        tokio::spawn(async { axum::serve(listener, routes).await });
        this
    }

    pub fn objects(&self) -> MutexGuard<'_, Objects> {
        self.0.lock().unwrap()
    }

    fn answer(&self, method: Method, path: &str, body: &str) -> Option<Value> {
        let mut objects = self.objects();
        let list =
            |items: Vec<&Value>| json!({"metadata": {"resourceVersion": "1"}, "items": items});
        let node = json!({"metadata": {"name": "node", "uid": "node-uid"}});
        let body: Value = serde_json::from_str(body).unwrap_or_default();
        objects.written.extend(body.is_object().then(|| body.clone()));
        if let Some((_, name)) = path.split_once("/resourceclaims/") {
            return objects.claims.get(name).cloned();
        }
        Some(match (method, path.contains("/resourceslices")) {
            (Method::GET, true) => list(objects.slices.values().collect()),
            (Method::DELETE, true) => objects.slices.remove(path.rsplit('/').next()?)?,
            (_, true) => {
                objects.slice_writes += 1;
                objects.slices.insert(body["metadata"]["name"].as_str()?.into(), body.clone());
                body
            }
            (Method::GET, _) if path.ends_with("/nodes") => list(vec![&node]),
            (Method::GET, _) => list(Vec::new()),
            (Method::PATCH, _) => node,
            _ => body,
        })
    }
}
