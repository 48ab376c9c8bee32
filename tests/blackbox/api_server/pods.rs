//! The subresources `eviction` and `status` of pods, with the answers of Kubernetes 1.34.

use axum::http::StatusCode;
use serde_json::{Value, json};

use super::{ApiServer, failure};
use crate::node::{Node, eventually};

/// Why a pod cannot be evicted. As on a real server, these come before the check of the UID.
#[derive(Clone, Copy)]
pub enum Refusal {
    /// The disruption budget of this name allows no eviction.
    Budget(&'static str),
    TwoBudgets,
    RateLimit,
    /// By the role.
    Forbidden,
}

fn refuse(code: StatusCode, message: &str, details: Value) -> (StatusCode, String) {
    let status =
        json!({"status": "Failure", "code": code.as_u16(), "message": message, "details": details});
    (code, status.to_string())
}

impl Refusal {
    /// `attempt` varies the numbers in the message, as the other pods of a budget would.
    fn answer(self, attempt: usize) -> (StatusCode, String) {
        match self {
            Self::Budget(name) => {
                let cause = format!(
                    "The disruption budget {name} needs 1000 healthy pods and has {attempt} currently"
                );
                refuse(
                    StatusCode::TOO_MANY_REQUESTS,
                    "Cannot evict pod as it would violate the pod's disruption budget.",
                    json!({"causes": [{"reason": "DisruptionBudget", "message": cause}]}),
                )
            }
            Self::TwoBudgets => refuse(
                StatusCode::INTERNAL_SERVER_ERROR,
                "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.",
                json!({}),
            ),
            Self::RateLimit => refuse(
                StatusCode::TOO_MANY_REQUESTS,
                "Too many requests, please try again later.",
                json!({"retryAfterSeconds": 1}),
            ),
            Self::Forbidden => {
                refuse(StatusCode::FORBIDDEN, "cannot create resource \"pods/eviction\"", json!({}))
            }
        }
    }
}

impl ApiServer {
    /// A running pod of a ReplicaSet, with the UID `uid-NAME`, which kubelet lists with these ids.
    pub fn run_replica(&self, node: &Node, name: &str, resource: &str, ids: &[&str]) {
        self.add_replica(name, |pod| {
            pod["spec"]["containers"][0]["resources"]["limits"][resource] =
                json!(ids.len().to_string());
        });
        node.kubelet.record(name, resource, ids.iter().map(|&id| id.to_owned()).collect());
    }

    /// Like [`Self::run_replica`], for a pod that asks for nothing and that kubelet does not list.
    pub fn add_replica(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let owner = json!({
            "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "set", "uid": "set-uid",
            "controller": true,
        });
        self.change_pod("ADDED", name, |pod| {
            *pod = json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {
                    "namespace": "default", "name": name, "uid": format!("uid-{name}"),
                    "ownerReferences": [owner],
                },
                "spec": {"nodeName": "node", "containers": [{"name": "main"}]},
                "status": {
                    "phase": "Running", "startTime": "2026-01-01T00:00:00Z", "hostIP": "192.0.2.1",
                },
            });
            edit(pod);
        });
    }

    /// Ends a pod, for kubelet and the API server.
    pub fn remove_pod(&self, node: &Node, name: &str) {
        node.kubelet.remove(name);
        self.change_pod("DELETED", name, |_| {});
    }

    /// Waits until exactly these pods have been evicted, in any order.
    pub async fn has_evicted(&self, names: &[&str]) {
        eventually(&format!("the eviction of {names:?}"), async || {
            let evicted = &self.objects().evicted;
            let all = names.iter().all(|name| evicted.iter().any(|evicted| evicted == name));
            (all && evicted.len() == names.len()).then_some(())
        })
        .await;
    }

    /// An evicted pod stays in its grace period until the test removes it.
    pub(super) fn evict(&self, name: &str, eviction: &Value) -> (StatusCode, String) {
        let options = &eviction["deleteOptions"];
        let mut objects = self.objects();
        objects.evictions.push(eviction.clone());
        let Some(pod) = objects.pods.get(name) else {
            return refuse(StatusCode::NOT_FOUND, &format!("pods {name:?} not found"), json!({}));
        };
        if let Some(refusal) = objects.refusals.get(name) {
            return refusal.answer(objects.evictions.len());
        }
        let uid = &options["preconditions"]["uid"];
        if !uid.is_null() && *uid != pod["metadata"]["uid"] {
            let message = "the UID in the precondition does not match the UID in record";
            return refuse(StatusCode::CONFLICT, message, json!({}));
        }
        if options["dryRun"].is_null() && pod["metadata"]["deletionTimestamp"].is_null() {
            objects.evicted.push(name.to_owned());
            drop(objects);
            self.change_pod("MODIFIED", name, |pod| {
                pod["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:01:00Z");
            });
        }
        (StatusCode::CREATED, json!({"status": "Success", "code": 201}).to_string())
    }

    /// A strategic patch of the conditions.
    pub(super) fn patch_pod_status(&self, name: &str, patch: &Value) -> (StatusCode, String) {
        let Some(pod) = self.objects().pods.get(name).cloned() else {
            return failure(StatusCode::NOT_FOUND, "NotFound");
        };
        let uid = &patch["metadata"]["uid"];
        if !uid.is_null() && *uid != pod["metadata"]["uid"] {
            let message = "metadata.uid: Invalid value: field is immutable";
            return refuse(StatusCode::UNPROCESSABLE_ENTITY, message, json!({}));
        }
        let mut conditions = pod["status"]["conditions"].as_array().cloned().unwrap_or_default();
        for change in patch["status"]["conditions"].as_array().unwrap() {
            match conditions.iter_mut().find(|present| present["type"] == change["type"]) {
                Some(Value::Object(present)) => present.extend(change.as_object().unwrap().clone()),
                _ => conditions.push(change.clone()),
            }
        }
        self.change_pod("MODIFIED", name, |pod| pod["status"]["conditions"] = json!(conditions));
        (StatusCode::OK, self.objects().pods[name].to_string())
    }
}
