//! What the agent leaves in the API server.

use std::collections::BTreeMap;
use std::fmt::Debug;

use anyhow::Result;
use k8s_openapi::api::core::v1::{self as k8s, ConfigMap, Node};
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use npu_agent_api::{Access, reduce_pod};
use npu_agent_cluster::node_plan::CONDITION;
use npu_agent_cluster::withdraw::metadata_patch;
use npu_agent_cluster::{host, node_info};
use npu_agent_mindcluster::device_info::{NAME_PREFIX, NAMESPACE};
use npu_agent_mindcluster::separations;
use npu_agent_plugin::dra;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::resources::is_our_resource;
use crate::config::Settings;

pub struct Objects {
    client: Client,
    node: String,
    /// The unfinished pods that ask for our resources, even if kubelet has yet to admit them.
    pub npu_pods: Vec<String>,
}

/// Uses `list`, since the agent's role does not allow `get`.
async fn find_by_name<K: Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    name: &str,
) -> Result<Option<K>> {
    let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
    Ok(api.list(&by_name).await?.items.pop())
}

impl Objects {
    pub async fn find(node: &str, settings: &Settings, access: &Access) -> Result<Self> {
        let client = access.client().await?;
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let pods = Api::<k8s::Pod>::all(client.clone()).list(&on_node).await?;
        let npu_pods = pods
            .into_iter()
            .map(reduce_pod)
            .filter(|(_, pod)| {
                !pod.finished
                    && pod
                        .requests
                        .iter()
                        .any(|request| is_our_resource(&request.resource, settings))
            })
            .map(|(name, _)| name.to_string())
            .collect();
        Ok(Self { client, node: node.to_owned(), npu_pods })
    }

    pub async fn remove(self, settings: &Settings, removed: &mut Vec<String>) -> Result<()> {
        self.clean_node(settings, removed).await?;
        if settings.host_health && settings.mindcluster {
            self.remove_node_info(removed).await?;
        }
        if settings.dra {
            self.remove_slices(removed).await?;
        }
        self.remove_device_info(removed).await
    }

    async fn clean_node(&self, settings: &Settings, removed: &mut Vec<String>) -> Result<()> {
        let nodes = Api::<Node>::all(self.client.clone());
        let Some(node) = find_by_name(&nodes, &self.node).await? else { return Ok(()) };
        let options = PatchParams::default();
        let (patch, removes) = metadata_patch(&node);
        if !removes.is_empty() {
            nodes.patch(&self.node, &options, &Patch::Merge(patch)).await?;
            removed.extend(removes);
        }
        let (patch, removes) = status_patch(&node, settings);
        if !removes.is_empty() {
            nodes.patch_status(&self.node, &options, &Patch::Strategic(patch)).await?;
            removed.extend(removes);
        }
        Ok(())
    }

    async fn remove_node_info(&self, removed: &mut Vec<String>) -> Result<()> {
        let namespace = npu_agent_mindcluster::node_info::NAMESPACE;
        let maps = Api::namespaced(self.client.clone(), namespace);
        if node_info::remove(&maps, &self.node).await? {
            removed.push(format!("ConfigMap {namespace}/{}", node_info::name(&self.node)));
        }
        Ok(())
    }

    async fn remove_slices(&self, removed: &mut Vec<String>) -> Result<()> {
        let slices = Api::<ResourceSlice>::all(self.client.clone());
        let found = slices.list(&ListParams::default().fields(&dra::selector(&self.node))).await?;
        let names = found.iter().map(ResourceExt::name_any);
        for name in names.filter(|name| dra::is_our_slice(&self.node, name)) {
            slices.delete(&name, &DeleteParams::default()).await?;
            removed.push(format!("ResourceSlice {name}"));
        }
        Ok(())
    }

    /// The vendor's plugin writes a ConfigMap of the same name, but without our annotation.
    async fn remove_device_info(&self, removed: &mut Vec<String>) -> Result<()> {
        let maps = Api::<ConfigMap>::namespaced(self.client.clone(), NAMESPACE);
        let name = format!("{NAME_PREFIX}{}", self.node);
        let found = find_by_name(&maps, &name).await?;
        if found.is_some_and(|map| map.annotations().contains_key(separations::RECEIPT)) {
            maps.delete(&name, &DeleteParams::default()).await?;
            removed.push(format!("ConfigMap {NAMESPACE}/{name}"));
        }
        Ok(())
    }
}

/// A strategic patch, and what it removes.
fn status_patch(node: &Node, settings: &Settings) -> (Value, Vec<String>) {
    let status = node.status.clone().unwrap_or_default();
    let resources: BTreeMap<_, _> = status
        .capacity
        .iter()
        .flat_map(BTreeMap::keys)
        .filter(|name| is_our_resource(name, settings))
        .map(|name| (name, Value::Null))
        .collect();
    let mut removes: Vec<_> = resources.keys().map(|name| format!("resource {name}")).collect();
    if status.conditions.iter().flatten().any(|condition| condition.type_ == CONDITION) {
        removes.push(format!("condition {CONDITION}"));
    }
    if host::has_condition(node) {
        removes.push(format!("condition {}", host::CONDITION));
    }
    let conditions = json!([{"type": CONDITION, "$patch": "delete"}, host::without_condition()]);
    let status = json!({"capacity": resources, "allocatable": resources, "conditions": conditions});
    (json!({"status": status}), removes)
}
