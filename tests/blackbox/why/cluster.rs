//! The API server of these tests, and the objects that they put in it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{StatusCode, Uri};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::process::Command;

use crate::node::{ASCEND910, BINARY, text};

pub const FAULT: &str = "fault 80E18402 (SeparateNPU): HBM: 64 rows retired";

#[derive(Default)]
struct State {
    objects: Vec<Value>,
    /// A request whose path contains one of these is answered with 403.
    forbidden: &'static [&'static str],
    requests: usize,
}

pub struct Cluster {
    state: Arc<Mutex<State>>,
    dir: tempfile::TempDir,
}

pub struct Answer {
    pub json: Value,
    pub text: String,
}

/// Like a JSON merge patch, but that `null` is kept.
pub fn merged(mut object: Value, changes: Value) -> Value {
    let Value::Object(changes) = changes else { return changes };
    for (key, change) in changes {
        object[&key] = merged(object[&key].take(), change);
    }
    object
}

/// A pod for which the scheduler has found no node.
pub fn pod(name: &str, chips: usize, changes: Value) -> Value {
    let message = format!("0/1 nodes are available: 1 Insufficient {ASCEND910}.");
    let pod = json!({
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "ml", "uid": "uid"},
        "spec": {"containers": [asking(ASCEND910, &chips.to_string())]},
        "status": {"phase": "Pending", "conditions": [{"type": "PodScheduled", "status": "False", "message": message}]},
    });
    merged(pod, changes)
}

pub fn asking(resource: &str, count: &str) -> Value {
    json!({"name": "main", "resources": {"limits": {resource: count, "cpu": "1"}}})
}

pub fn running(name: &str, node: &str, chips: &[u32]) -> Value {
    let ids: Vec<_> = chips.iter().map(|chip| format!("Ascend910-{chip}")).collect();
    let changes = json!({
        "metadata": {"annotations": {"huawei.com/AscendReal": ids.join(",")}},
        "spec": {"nodeName": node},
        "status": {"phase": "Running", "containerStatuses": [{"name": "main", "state": {"running": {}}}]},
    });
    pod(name, chips.len(), changes)
}

pub fn conditions(ready: &str, status: &str, reason: &str, message: &str) -> Value {
    json!([
        {"type": "Ready", "status": ready},
        {"type": "NPUHealthy", "status": status, "reason": reason, "message": message},
    ])
}

/// A node with 8 fit chips.
pub fn node(name: &str, changes: Value) -> Value {
    let node = json!({
        "kind": "Node",
        "metadata": {"name": name, "labels": {"npu-agent.io/healthy": "8", "npu-agent.io/largest-free-group": "8"}},
        "status": {
            "capacity": {ASCEND910: "8"},
            "allocatable": {ASCEND910: "8"},
            "conditions": conditions("True", "True", "AllChipsFit", ""),
        },
    });
    merged(node, changes)
}

pub fn with_unfit(node: Value, allocatable: u32, message: &str) -> Value {
    let conditions = conditions("True", "False", "ChipsUnfit", message);
    merged(
        node,
        json!({"status": {"allocatable": {ASCEND910: allocatable.to_string()}, "conditions": conditions}}),
    )
}

pub fn with_fault(node: Value, chip: u32) -> Value {
    with_unfit(node, 7, &format!("Ascend910-{chip}: {FAULT}"))
}

pub fn device_info(node: &str, lists: Value) -> Value {
    let report = json!({"DeviceInfo": {"DeviceList": lists}}).to_string();
    let metadata =
        json!({"name": format!("mindx-dl-deviceinfo-{node}"), "namespace": "kube-system"});
    json!({"kind": "ConfigMap", "metadata": metadata, "data": {"DeviceInfoCfg": report}})
}

/// An Event about the pod `job`.
pub fn event(reason: &str, message: &str, minute: u32) -> Value {
    json!({
        "kind": "Event",
        "metadata": {"namespace": "ml"},
        "involvedObject": {"kind": "Pod", "name": "job", "uid": "uid"},
        "reason": reason,
        "message": message,
        "lastTimestamp": format!("2026-01-01T00:{minute:02}:00Z"),
    })
}

fn matches_fields(object: &Value, selector: &str) -> bool {
    let selector = selector.replace("%3D", "=").replace("%21", "!");
    selector.split("%2C").filter_map(|term| term.split_once('=')).all(|(field, value)| {
        let pointer = format!("/{}", field.trim_end_matches('!').replace('.', "/"));
        object.pointer(&pointer).is_some_and(|own| own == value) != field.ends_with('!')
    })
}

impl State {
    fn answer(&self, uri: &Uri) -> Result<String, StatusCode> {
        if self.forbidden.iter().any(|part| uri.path().contains(part)) {
            return Err(StatusCode::FORBIDDEN);
        }
        let parts: Vec<_> =
            uri.path().split('/').skip_while(|part| !part.starts_with("v1")).skip(1).collect();
        let (namespace, parts) = match &parts[..] {
            ["namespaces", namespace, rest @ ..] => (Some(*namespace), rest),
            all => (None, all),
        };
        let mut objects = self.objects.iter().filter(|object| {
            object["kind"].as_str().unwrap().to_lowercase() + "s" == parts[0]
                && namespace.is_none_or(|namespace| object["metadata"]["namespace"] == namespace)
        });
        if let Some(name) = parts.get(1) {
            let object = objects
                .find(|object| object["metadata"]["name"] == *name)
                .ok_or(StatusCode::NOT_FOUND)?;
            // A test keeps a pod's log in a field that the real Pod does not have.
            let is_log = parts.len() > 2;
            return Ok(if is_log {
                object["log"].as_str().unwrap_or("").into()
            } else {
                object.to_string()
            });
        }
        let query: BTreeMap<_, _> =
            uri.query().unwrap().split('&').filter_map(|pair| pair.split_once('=')).collect();
        let number = |key| query.get(key).map_or(0, |value| value.parse::<usize>().unwrap());
        let selector = query.get("fieldSelector").unwrap_or(&"");
        let mut rest =
            objects.filter(|object| matches_fields(object, selector)).skip(number("continue"));
        let items: Vec<_> = rest.by_ref().take(number("limit")).collect();
        let next = rest.next().map(|_| (number("continue") + items.len()).to_string());
        Ok(json!({"metadata": {"continue": next}, "items": items}).to_string())
    }
}

impl Cluster {
    pub async fn of(objects: impl IntoIterator<Item = Value>) -> Self {
        let state =
            Arc::new(Mutex::new(State { objects: Vec::from_iter(objects), ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "namespace": "ml"}}],
            "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
        });
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("kubeconfig"), config.to_string()).unwrap();
        let shared = state.clone();
        let routes = Router::new().fallback(move |uri: Uri| async move {
            let mut state = shared.lock().unwrap();
            state.requests += 1;
            state.answer(&uri)
        });
        tokio::spawn(axum::serve(listener, routes).into_future());
        Self { state, dir }
    }

    pub fn add(&self, object: Value) {
        self.state.lock().unwrap().objects.push(object);
    }

    pub fn forbid(&self, parts: &'static [&'static str]) {
        self.state.lock().unwrap().forbidden = parts;
    }

    /// Leaves the user only what a Role in the pod's namespace can give.
    pub fn confine_to_namespace(&self) {
        self.forbid(&["v1/nodes", "v1/pods", "v1/resource", "/kube-system/", "/default/"]);
    }

    pub fn requests(&self) -> usize {
        self.state.lock().unwrap().requests
    }

    pub async fn run(&self, line: &str) -> Result<String, String> {
        let mut command = Command::new(BINARY);
        command.env_clear().current_dir(self.dir.path()).arg("--kubeconfig=kubeconfig");
        let output = command.args(line.split(' ')).output().await.unwrap();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    /// Asks about the pod `job`.
    pub async fn why(&self) -> Answer {
        let json = serde_json::from_str(&self.run("why job --json").await.unwrap()).unwrap();
        Answer { json, text: self.run("why job").await.unwrap() }
    }
}

pub async fn why(objects: impl IntoIterator<Item = Value>) -> Answer {
    Cluster::of(objects).await.why().await
}

impl Answer {
    #[track_caller]
    pub fn has_causes(&self, expected: &[&str]) -> &Self {
        let findings = self.json["findings"].as_array().unwrap();
        let causes: Vec<_> =
            findings.iter().map(|finding| finding["cause"].as_str().unwrap()).collect();
        assert_eq!(causes, expected, "{}", self.text);
        self
    }

    #[track_caller]
    pub fn says(&self, words: &str) -> &Self {
        assert!(self.text.contains(words), "no {words:?} in:\n{}", self.text);
        self
    }
}
