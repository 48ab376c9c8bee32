//! Annotates a pod with the verbs `get` and `update`, for a role that lacks `patch`.

use k8s_openapi::api::core::v1 as k8s;
use kube::api::{GetParams, PostParams};
use kube::core::Request;
use kube::{Client, Error, Resource};
use npu_agent_model::Pod;
use serde_json::{Map, Value};

/// `annotations` is an object, in which `null` removes a key. If the pod has changed meanwhile, or
/// is a later one of the same name, the API server answers with a conflict.
pub async fn annotate(client: &Client, pod: &Pod, annotations: &Value) -> kube::Result<()> {
    let pods = Request::new(k8s::Pod::url_path(&(), Some(&pod.name.namespace)));
    let get = pods.get(&pod.name.name, &GetParams::default()).map_err(Error::BuildRequest)?;
    // The typed pod would drop the fields that a newer Kubernetes has added.
    let mut object: Value = client.request(get).await?;
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        let present = metadata.get("annotations").and_then(Value::as_object);
        let mut merged: Map<_, _> = present.cloned().unwrap_or_default();
        merged.extend(annotations.as_object().cloned().unwrap_or_default());
        merged.retain(|_, value| !value.is_null());
        metadata.insert("annotations".to_owned(), merged.into());
        metadata.insert("uid".to_owned(), pod.uid.as_str().into());
    }
    let update = pods.replace(&pod.name.name, &PostParams::default(), object.to_string().into());
    client.request::<Value>(update.map_err(Error::BuildRequest)?).await?;
    Ok(())
}
