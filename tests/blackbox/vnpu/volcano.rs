//! An API server on loopback with one node, to which a test binds pods as Volcano would.

use std::collections::BTreeMap;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use npu_kubelet::device_plugin::ContainerAllocateResponse;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::node::{Node, eventually};

#[derive(Default)]
struct Objects {
    pods: BTreeMap<String, Value>,
    /// Every change of a pod. A resource version is a place in it.
    events: Vec<Value>,
    device_info: Value,
}

#[derive(Clone)]
pub struct Volcano(watch::Sender<Objects>);

impl Objects {
    fn change(&mut self, kind: &str, name: &str, edit: impl FnOnce(&mut Value)) {
        let pod = self.pods.entry(name.to_owned()).or_default();
        edit(pod);
        pod["metadata"]["resourceVersion"] = json!((self.events.len() + 1).to_string());
        self.events.push(json!({"type": kind, "object": pod}));
        self.pods.retain(|known, _| known != name || kind != "DELETED");
    }
}

impl Volcano {
    /// Writes the node's kubeconfig, and serves until the test ends.
    pub async fn serve(node: &Node) -> Self {
        let listener = node.api_listener().await;
        let volcano = Self(watch::Sender::default());
        let shared = volcano.clone();
        let routes = Router::new().fallback(move |method, uri, body: String| async move {
            let answer = shared.answer(method, uri, &body).await;
            let absent = json!({"status": "Failure", "reason": "NotFound", "code": 404});
            answer.map_or((StatusCode::NOT_FOUND, absent.to_string()), |it| (StatusCode::OK, it))
        });
        tokio::spawn(axum::serve(listener, routes).into_future());
        volcano
    }

    async fn answer(&self, method: Method, uri: Uri, body: &str) -> Option<String> {
        let query = |key| uri.query()?.split('&').find_map(|it| it.strip_prefix(key));
        let (parent, name) = uri.path().rsplit_once('/')?;
        let body: Value = serde_json::from_str(body).unwrap_or_default();
        if query("watch=").is_some() {
            let seen: usize = query("resourceVersion=")?.parse().ok()?;
            let mut objects = self.0.subscribe();
            let news = objects.wait_for(|it| name == "pods" && it.events.len() > seen).await;
            return Some(news.ok()?.events[seen..].iter().map(|it| format!("{it}\n")).collect());
        }
        if parent.ends_with("/pods") {
            self.0.borrow().pods.get(name)?;
            for (key, value) in body["metadata"]["annotations"].as_object().into_iter().flatten() {
                self.change("MODIFIED", name, |it| {
                    it["metadata"]["annotations"][key] = value.clone()
                });
            }
            return Some(self.0.borrow().pods[name].to_string());
        }
        if method != Method::GET {
            if body["kind"] == "ConfigMap" {
                self.0.send_modify(|it| it.device_info = body["data"]["DeviceInfoCfg"].clone());
            }
            return Some(body.to_string());
        }
        let objects = self.0.borrow();
        let items = Vec::from_iter(objects.pods.values().filter(|_| name == "pods"));
        let metadata = json!({"resourceVersion": objects.events.len().to_string()});
        Some(json!({"metadata": metadata, "items": items}).to_string())
    }

    fn change(&self, kind: &str, name: &str, edit: impl FnOnce(&mut Value)) {
        self.0.send_modify(|objects| objects.change(kind, name, edit));
    }

    fn bind(&self, name: &str, (resource, count): (&str, usize), annotations: Value) {
        let uid = format!("uid-{}", self.0.borrow().events.len());
        let metadata =
            json!({"namespace": "default", "name": name, "uid": uid, "annotations": annotations});
        let main = json!({"name": "main", "resources": {"limits": {resource: count.to_string()}}});
        let spec = json!({"containers": [main]});
        self.change("ADDED", name, |pod| {
            *pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        });
    }

    fn enter(&self, name: &str, phase: &str) {
        let status =
            json!({"phase": phase, "startTime": "2026-01-01T00:00:00Z", "hostIP": "192.0.2.1"});
        self.change("MODIFIED", name, |pod| pod["status"] = status);
    }

    /// Binds a pod and has kubelet admit it. One that is refused fails, as on a real node.
    pub async fn admit(
        &self,
        node: &Node,
        name: &str,
        (resource, count): (&str, usize),
        annotations: Value,
    ) -> Result<ContainerAllocateResponse, String> {
        self.bind(name, (resource, count), annotations);
        node.kubelet.record(name, resource, Vec::new());
        let outcome = node.kubelet.admit(name, resource, count).await;
        if outcome.is_err() {
            node.kubelet.remove(name);
        }
        self.enter(name, if outcome.is_ok() { "Running" } else { "Failed" });
        outcome.map(|(_, reply)| reply).map_err(|status| status.message().to_owned())
    }

    /// A running pod that another plugin admitted.
    pub fn inherit(
        &self,
        node: &Node,
        name: &str,
        resource: &str,
        ids: Vec<String>,
        annotations: Value,
    ) {
        self.bind(name, (resource, ids.len()), annotations);
        node.kubelet.record(name, resource, ids);
        self.enter(name, "Running");
    }

    pub fn delete(&self, node: &Node, name: &str) {
        node.kubelet.remove(name);
        self.change("DELETED", name, |_| {});
    }

    /// Waits until the pod has this annotation.
    pub async fn annotation(&self, pod: &str, key: &str) -> String {
        eventually(key, async || {
            self.0.borrow().pods[pod]["metadata"]["annotations"][key].as_str().map(str::to_owned)
        })
        .await
    }

    /// Waits until a list in the device-info ConfigMap is this.
    pub async fn reports(&self, key: &str, expected: &str) {
        eventually(&format!("{key} to be {expected:?}"), async || {
            let report: Value = serde_json::from_str(self.0.borrow().device_info.as_str()?).ok()?;
            (report["DeviceInfo"]["DeviceList"][key] == expected).then_some(())
        })
        .await;
    }
}
