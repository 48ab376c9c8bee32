//! What the agent leaves in the API server.

use std::collections::BTreeMap;
use std::fmt::Debug;

use anyhow::Result;
use k8s_openapi::api::core::v1::{self as k8s, ConfigMap, Node};
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::is_ours;
use crate::api;
use npu_agent_cluster::node_plan::{CONDITION, MANAGER, LastApplied};
use npu_agent_cluster::{host, node_info};
use crate::config::Settings;
use crate::dra;
use npu_agent_mindcluster::device_info::{NAME_PREFIX, NAMESPACE};
use npu_agent_mindcluster::separations;
use npu_agent_model::Pod;

pub struct Objects {
    client: Client,
    node: String,
    /// With those that kubelet has yet to admit.
    pub npu_pods: Vec<String>,
}

/// By listing, which the agent's role allows.
async fn named<K: Clone + DeserializeOwned + Debug>(api: &Api<K>, name: &str) -> Result<Option<K>> {
    let only = ListParams::default().fields(&format!("metadata.name={name}"));
    Ok(api.list(&only).await?.items.pop())
}

impl Objects {
    pub async fn find(node: &str, settings: &Settings) -> Result<Self> {
        let client = api::client().await?;
        let here = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let pods = Api::<k8s::Pod>::all(client.clone()).list(&here).await?;
        let npu_pods = (pods.into_iter().map(reduce_pod))
            .filter(|(_, pod)| {
                !pod.finished && pod.requests.iter().any(|ask| is_ours(&ask.resource, settings))
            })
            .map(|(name, _)| name.to_string())
            .collect();
        Ok(Self { client, node: node.to_owned(), npu_pods })
    }

    pub async fn remove(self, settings: &Settings, removed: &mut Vec<String>) -> Result<()> {
        let (nodes, options) = (Api::<Node>::all(self.client.clone()), PatchParams::default());
        if let Some(node) = named(&nodes, &self.node).await? {
            let (patch, what) = metadata_patch(&node);
            if !what.is_empty() {
                nodes.patch(&self.node, &options, &Patch::Merge(patch)).await?;
                removed.extend(what);
            }
            let (patch, what) = status_patch(&node, settings);
            if !what.is_empty() {
                nodes.patch_status(&self.node, &options, &Patch::Strategic(patch)).await?;
                removed.extend(what);
            }
        }
        if settings.host_health && settings.mindcluster {
            let space = npu_agent_mindcluster::node_info::NAMESPACE;
            if node_info::remove(&Api::namespaced(self.client.clone(), space), &self.node).await? {
                removed.push(format!("ConfigMap {space}/{}", node_info::name(&self.node)));
            }
        }
        if settings.dra {
            let slices = Api::<ResourceSlice>::all(self.client.clone());
            let found =
                slices.list(&ListParams::default().fields(&dra::selector(&self.node))).await?;
            let names = found.iter().map(ResourceExt::name_any);
            for name in names.filter(|name| dra::is_our_slice(&self.node, name)) {
                slices.delete(&name, &DeleteParams::default()).await?;
                removed.push(format!("ResourceSlice {name}"));
            }
        }
        let maps = Api::<ConfigMap>::namespaced(self.client, NAMESPACE);
        let name = format!("{NAME_PREFIX}{}", self.node);
        let ours = |map: &ConfigMap| map.annotations().contains_key(separations::RECEIPT);
        if named(&maps, &name).await?.as_ref().is_some_and(ours) {
            maps.delete(&name, &DeleteParams::default()).await?;
            removed.push(format!("ConfigMap {NAMESPACE}/{name}"));
        }
        Ok(())
    }
}

/// The `labels` or `annotations` that the API server records the agent as the last to change.
fn written(node: &Node, part: &str) -> BTreeMap<String, Value> {
    let ours = node.managed_fields().iter().filter(|it| it.manager.as_deref() == Some(MANAGER));
    ours.filter_map(|it| it.fields_v1.as_ref()?.0["f:metadata"][format!("f:{part}")].as_object())
        .flat_map(|fields| fields.keys())
        .filter_map(|field| Some((field.strip_prefix("f:")?.to_owned(), Value::Null)))
        .collect()
}

/// A merge patch that holds only if the node is still as seen, and what it removes.
fn metadata_patch(node: &Node) -> (Value, Vec<String>) {
    let (labels, annotations) = (written(node, "labels"), written(node, "annotations"));
    let receipt = LastApplied::of(node);
    let (ours, theirs): (Vec<_>, Vec<_>) = (node.spec.iter())
        .flat_map(|spec| spec.taints.iter().flatten())
        .partition(|it| receipt.taints.contains(&(it.key.clone(), it.effect.clone())));
    let what = (labels.keys().map(|key| format!("label {key}")))
        .chain(annotations.keys().map(|key| format!("annotation {key}")))
        .chain(ours.iter().map(|taint| format!("taint {}", taint.key)))
        .collect();
    let version = node.resource_version();
    let metadata =
        json!({"resourceVersion": version, "labels": labels, "annotations": annotations});
    (json!({"metadata": metadata, "spec": {"taints": theirs}}), what)
}

/// A strategic patch, and what it removes.
fn status_patch(node: &Node, settings: &Settings) -> (Value, Vec<String>) {
    let status = node.status.clone().unwrap_or_default();
    let resources: BTreeMap<_, _> = (status.capacity.iter().flat_map(BTreeMap::keys))
        .filter(|name| is_ours(name, settings))
        .map(|name| (name, Value::Null))
        .collect();
    let mut what: Vec<_> = resources.keys().map(|name| format!("resource {name}")).collect();
    if status.conditions.iter().flatten().any(|it| it.type_ == CONDITION) {
        what.push(format!("condition {CONDITION}"));
    }
    what.extend(host::has_condition(node).then(|| format!("condition {}", host::CONDITION)));
    let conditions = json!([{"type": CONDITION, "$patch": "delete"}, host::without_condition()]);
    let status = json!({"capacity": resources, "allocatable": resources, "conditions": conditions});
    (json!({"status": status}), what)
}
