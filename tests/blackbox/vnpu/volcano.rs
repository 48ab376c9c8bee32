//! Binds pods to the node as Volcano would, and reads what it would read.

use npu_kubelet::device_plugin::ContainerAllocateResponse;
use serde_json::{Value, json};

use crate::api_server::ApiServer;
use crate::node::{Node, eventually};

#[derive(Clone)]
pub struct Volcano(pub ApiServer);

impl Volcano {
    pub async fn serve(node: &Node) -> Self {
        Self(ApiServer::serve(node).await)
    }

    pub fn bind(&self, name: &str, (resource, count): (&str, usize), annotations: Value) {
        let uid = format!("uid-{}", self.0.version());
        let metadata =
            json!({"namespace": "default", "name": name, "uid": uid, "annotations": annotations});
        let main = json!({"name": "main", "resources": {"limits": {resource: count.to_string()}}});
        let spec = json!({"containers": [main]});
        self.0.change_pod("ADDED", name, |pod| {
            *pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        });
    }

    pub fn enter(&self, name: &str, phase: &str) {
        let status =
            json!({"phase": phase, "startTime": "2026-01-01T00:00:00Z", "hostIP": "192.0.2.1"});
        self.0.change_pod("MODIFIED", name, |pod| pod["status"] = status);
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

    /// The pod's grace period begins.
    pub fn begin_to_delete(&self, name: &str) {
        self.0.change_pod("MODIFIED", name, |pod| {
            pod["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:01:00Z");
        });
    }

    pub fn delete(&self, node: &Node, name: &str) {
        node.kubelet.remove(name);
        self.0.change_pod("DELETED", name, |_| {});
    }

    /// Waits until the pod has this annotation.
    pub async fn annotation(&self, pod: &str, key: &str) -> String {
        eventually(key, async || {
            self.0.objects().pods[pod]["metadata"]["annotations"][key].as_str().map(str::to_owned)
        })
        .await
    }

    /// Waits until a list in the device-info ConfigMap is this.
    pub async fn reports(&self, key: &str, expected: &str) {
        eventually(&format!("{key} to be {expected:?}"), async || {
            let objects = self.0.objects();
            let last = objects
                .written
                .iter()
                .rev()
                .find_map(|body| body["data"]["DeviceInfoCfg"].as_str())?;
            let report: Value = serde_json::from_str(last).ok()?;
            (report["DeviceInfo"]["DeviceList"][key] == expected).then_some(())
        })
        .await;
    }
}
