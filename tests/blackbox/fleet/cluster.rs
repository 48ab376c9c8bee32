//! An API server with any number of nodes, which pages and selects as the real one does.

use std::collections::BTreeMap;
use std::process::Output;

use axum::Router;
use axum::http::{StatusCode, Uri};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::process::Command;

use crate::node::{BINARY, text};

/// A server may return fewer objects than the client's limit.
const PAGE_SIZE: usize = 3;

#[derive(Clone, Default)]
pub struct Cluster {
    pub nodes: Vec<Value>,
    pub pods: Vec<Value>,
    pub config_maps: Vec<Value>,
    pub slices: Vec<Value>,
    /// A request whose path ends in one of these is refused.
    pub forbidden: Vec<&'static str>,
}

pub fn ready_node(name: &str) -> Value {
    let ready = json!({"type": "Ready", "status": "True"});
    json!({"metadata": {"name": name}, "status": {"conditions": [ready]}})
}

pub fn agent_pod(node: &str) -> Value {
    let labels = json!({"npu-agent.io/agent": "npu-agent"});
    json!({
        "metadata": {"namespace": "kube-system", "name": format!("agent-{node}"), "labels": labels},
        "spec": {"nodeName": node, "volumes": [{"name": "host", "hostPath": {"path": "/"}}]},
        "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

impl Cluster {
    pub async fn output(&self, flags: &str) -> Output {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = format!("http://{}", listener.local_addr().unwrap());
        let config = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": server}}],
            "users": [{"name": "test", "user": {}}],
        });
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config.to_string()).unwrap();
        let cluster = self.clone();
        let routes = Router::new().fallback(move |uri: Uri| async move { cluster.answer(&uri) });
        let server = tokio::spawn(axum::serve(listener, routes).into_future());
        let mut command = Command::new(BINARY);
        command.env_clear().env("KUBECONFIG", file.path());
        let output = command.arg("fleet").args(flags.split_whitespace()).output().await.unwrap();
        server.abort();
        output
    }

    pub async fn text(&self, flags: &str) -> String {
        let output = self.output(flags).await;
        assert!(output.status.success(), "{}", text(&output.stderr));
        text(&output.stdout)
    }

    pub async fn json(&self, flags: &str) -> Value {
        serde_json::from_str(&self.text(&format!("--json {flags}")).await).unwrap()
    }

    fn answer(&self, uri: &Uri) -> (StatusCode, String) {
        if self.forbidden.iter().any(|path| uri.path().ends_with(path)) {
            let status = json!({"status": "Failure", "message": "no such right", "code": 403});
            return (StatusCode::FORBIDDEN, status.to_string());
        }
        let parameters = uri.query().unwrap().split('&').filter_map(|pair| pair.split_once('='));
        let query: BTreeMap<_, _> = parameters.map(|(key, value)| (key, decode(value))).collect();
        let terms = |key| query.get(key).into_iter().flat_map(|selector| selector.split(','));
        let (scope, kind) = uri.path().rsplit_once('/').unwrap();
        let objects = match kind {
            "nodes" => &self.nodes,
            "pods" => &self.pods,
            "configmaps" => &self.config_maps,
            "resourceslices" => &self.slices,
            other => panic!("no objects of the kind {other}"),
        };
        let namespace = scope.strip_prefix("/api/v1/namespaces/").filter(|_| kind == "pods");
        let node = terms("fieldSelector").find_map(|term| term.strip_prefix("spec.nodeName="));
        let selected = objects.iter().filter(|object| {
            terms("labelSelector").all(|term| matches(&object["metadata"]["labels"], term))
                && namespace.is_none_or(|namespace| object["metadata"]["namespace"] == namespace)
                && node.is_none_or(|node| object["spec"]["nodeName"] == node)
        });
        let start = query.get("continue").map_or(0, |token| token.parse().unwrap());
        let mut rest = selected.skip(start);
        let items = Vec::from_iter(rest.by_ref().take(PAGE_SIZE));
        let next = rest.next().map(|_| (start + PAGE_SIZE).to_string());
        (StatusCode::OK, json!({"metadata": {"continue": next}, "items": items}).to_string())
    }
}

fn decode(value: &str) -> String {
    let escapes = [("%2F", "/"), ("%3D", "="), ("%2C", ","), ("%21", "!")];
    escapes.iter().fold(value.to_owned(), |text, (escape, plain)| text.replace(escape, plain))
}

fn matches(labels: &Value, term: &str) -> bool {
    match (term.strip_prefix('!'), term.split_once('=')) {
        (Some(key), _) => labels.get(key).is_none(),
        (None, Some((key, value))) => labels[key] == value,
        (None, None) => labels.get(term).is_some(),
    }
}
