//! What every task of this crate needs once there is a client.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::Client;
use kube::api::{ListParams, Patch, PatchParams};
use npu_agent_api::{Api, WriteResult, is_forbidden, watch};
use npu_agent_engine::clock::rfc3339;
use npu_agent_engine::{EngineHandle, NodeReader};
use npu_agent_model::{Input, OperatorEdit, Program};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::ClusterConfig;
use crate::ownership::MANAGER;

const STORE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Context {
    pub config: Arc<ClusterConfig>,
    pub api: Api,
    pub engine: EngineHandle,
    pub reader: NodeReader,
    pub client: Client,
    pub node_name: String,
}

impl Context {
    /// The time in the form that Kubernetes objects use.
    pub fn now(&self) -> String {
        rfc3339(self.reader.clock.now())
    }

    pub fn config_maps(&self, namespace: &str) -> kube::Api<ConfigMap> {
        kube::Api::namespaced(self.client.clone(), namespace)
    }

    pub fn watch_config_map(
        &self,
        purpose: &'static str,
        namespace: &str,
        name: &str,
    ) -> watch::One<ConfigMap> {
        watch::object(&self.api, purpose, self.config_maps(namespace), name, self.object_poll())
    }

    fn nodes(&self) -> kube::Api<Node> {
        kube::Api::all(self.client.clone())
    }

    pub fn watch_node(&self, purpose: &'static str) -> watch::One<Node> {
        watch::object(&self.api, purpose, self.nodes(), &self.node_name, self.object_poll())
    }

    /// How often an object is read if the role does not allow watching it.
    pub fn object_poll(&self) -> Duration {
        self.config.timing.intervals().object_poll
    }

    /// Reads the node with its managed fields, which the watch drops.
    pub async fn fetch_node(&self, purpose: &'static str) -> WriteResult<Option<Node>> {
        self.fetch(purpose, self.nodes(), &self.node_name).await
    }

    pub async fn fetch<K>(
        &self,
        purpose: &'static str,
        kind: kube::Api<K>,
        name: &str,
    ) -> WriteResult<Option<K>>
    where
        K: Clone + DeserializeOwned + Debug,
    {
        self.api.read(purpose, find(self.config.program, &kind, name)).await
    }

    /// Applies a merge patch to the node, and returns the patched node.
    ///
    /// Some of the vendor's roles allow only a patch of the node's status. That can change labels and
    /// annotations too, but it ignores the spec.
    pub async fn patch_node(&self, purpose: &'static str, patch: Value) -> WriteResult<Node> {
        let may_use_status = self.api.has_vendor_role && patch.get("spec").is_none();
        let (nodes, options, patch) = (self.nodes(), patch_options(), Patch::Merge(patch));
        let request = async {
            match nodes.patch(&self.node_name, &options, &patch).await {
                Err(error) if may_use_status && is_forbidden(&error) => {
                    nodes.patch_status(&self.node_name, &options, &patch).await
                }
                outcome => outcome,
            }
        };
        self.api.write(purpose, request).await
    }

    /// The one writer of node conditions. The patch is strategic, so it leaves the conditions that
    /// it does not name alone. `status` is the part below the node's `status` key.
    pub async fn patch_node_status(
        &self,
        purpose: &'static str,
        status: Value,
    ) -> WriteResult<Node> {
        let (nodes, options) = (self.nodes(), patch_options());
        let patch = Patch::Strategic(serde_json::json!({"status": status}));
        self.api.write(purpose, nodes.patch_status(&self.node_name, &options, &patch)).await
    }

    /// Passes operators' edits to the core, and waits until they are in the snapshot and on disk.
    pub async fn apply_edits(&self, edits: Vec<OperatorEdit>) {
        if edits.is_empty() {
            return;
        }
        self.engine.send(edits.into_iter().map(Input::Operator)).await;
        // The caller is about to overwrite the object that holds the edits, so they must first be
        // safe from a crash. A failing disk must not stop the writer, though.
        let _ = self.engine.stored_twice(STORE_TIMEOUT).await;
    }
}

pub fn patch_options() -> PatchParams {
    PatchParams { field_manager: Some(MANAGER.to_owned()), ..PatchParams::default() }
}

/// Reads one object, with the verb that the role has: the vendor's can get, and ours can list.
pub async fn find<K>(program: Program, kind: &kube::Api<K>, name: &str) -> kube::Result<Option<K>>
where
    K: Clone + DeserializeOwned + Debug,
{
    if program == Program::DevicePlugin {
        match kind.get_opt(name).await {
            Err(error) if is_forbidden(&error) => {}
            found => return found,
        }
    }
    let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
    Ok(kind.list(&by_name).await?.items.pop())
}
