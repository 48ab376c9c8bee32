//! Fills the API server with copies of a real agent's Node, device-info ConfigMap and pod.

use anyhow::{Context, Result};
use hyper::Method;
use serde_json::{Value, json};

use crate::proxy::Connection;

const NODES: &str = "/api/v1/nodes";
const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";
const PODS: &str = "/api/v1/namespaces/kube-system/pods";
const REPORT_PREFIX: &str = "mindx-dl-deviceinfo-";
/// The most that kubelet lists, unless it is configured otherwise.
const IMAGES: usize = 50;
const TIME: &str = "2026-01-01T00:00:00Z";
/// The copies have this label.
pub const SELECTOR: &str = "bench=fleet";

#[derive(Clone)]
pub struct Original {
    node: Value,
    report: Value,
    pod: Value,
}

impl Original {
    /// Reads what the agent has written for a node of 8 chips, of which `fit` are fit.
    pub async fn read(
        api: &mut Connection,
        name: &str,
        resource: &str,
        fit: usize,
    ) -> Result<Self> {
        let mut node = api.get(&format!("{NODES}/{name}")).await?;
        let (key, value) = SELECTOR.split_once('=').context("no label")?;
        node["metadata"]["labels"][key] = json!(value);
        node["status"]["capacity"][resource] = json!("8");
        node["status"]["allocatable"][resource] = json!(fit.to_string());
        node["status"]["images"] = (0..IMAGES).map(image).collect();
        let report = api.get(&format!("{CONFIG_MAPS}/{REPORT_PREFIX}{name}")).await?;
        let mut daemon_set =
            api.get("/apis/apps/v1/namespaces/kube-system/daemonsets/npu-agent").await?;
        Ok(Self { node, report, pod: daemon_set["spec"]["template"].take() })
    }

    /// Returns the bytes that the three objects have as JSON.
    pub async fn copy(&self, api: &mut Connection, name: &str) -> Result<usize> {
        let node = renamed(&self.node, name);
        let report = renamed(&self.report, &format!("{REPORT_PREFIX}{name}"));
        let mut pod = renamed(&self.pod, name);
        pod["spec"]["nodeName"] = json!(name);
        let status = running_status(&pod).to_string();

        let node = api.send(Method::POST, NODES, node.to_string()).await?;
        let report = api.send(Method::POST, CONFIG_MAPS, report.to_string()).await?;
        api.send(Method::POST, PODS, pod.to_string()).await?;
        let pod = api.send(Method::PATCH, &format!("{PODS}/{name}/status"), status).await?;
        Ok(node.len() + report.len() + pod.len())
    }
}

fn renamed(object: &Value, name: &str) -> Value {
    let Value::Object(metadata) = &object["metadata"] else { return Value::Null };
    let mut copy = object.clone();
    copy["metadata"] = json!({
        "name": name, "labels": metadata.get("labels"), "annotations": metadata.get("annotations"),
    });
    copy
}

fn image(number: usize) -> Value {
    let name = format!("registry.example.com/machine-learning/training-{number}");
    let names = [format!("{name}@sha256:{number:064x}"), format!("{name}:2026.01")];
    json!({"names": names, "sizeBytes": 10_000_000_000_u64})
}

/// As kubelet would write it.
fn running_status(pod: &Value) -> Value {
    let kinds =
        ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"];
    let conditions =
        kinds.map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": TIME}));
    let spec = &pod["spec"]["containers"][0];
    let container = json!({
        "name": spec["name"], "image": spec["image"], "imageID": image(0)["names"][0],
        "containerID": format!("containerd://{:064x}", 1), "ready": true, "started": true,
        "restartCount": 0, "state": {"running": {"startedAt": TIME}},
        "resources": spec["resources"], "volumeMounts": spec["volumeMounts"],
    });
    json!({"status": {
        "phase": "Running", "startTime": TIME, "hostIP": "192.0.2.1", "podIP": "192.0.2.2",
        "conditions": conditions, "containerStatuses": [container],
    }})
}
