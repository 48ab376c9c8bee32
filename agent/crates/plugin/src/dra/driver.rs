//! The state that the DRA driver's tasks and gRPC services share.

use std::collections::BTreeSet;
use std::sync::Arc;

use npu_agent_api::Api;
use npu_agent_engine::{EngineHandle, NodeReader, Registration};
use npu_agent_model::PodName;
use tokio::sync::{Mutex, watch};

use crate::cdi::SpecKeeper;
use crate::config::PluginConfig;

#[derive(Clone)]
pub struct Driver {
    pub config: Arc<PluginConfig>,
    /// The node's name, which is also the name of its pool of devices.
    pub node: String,
    pub api: Api,
    pub engine: EngineHandle,
    pub reader: NodeReader,
    pub specs: SpecKeeper,
    pub readiness: watch::Sender<Readiness>,
    /// The pods that got their chips from a device plugin. The scheduler does not know of those.
    pub device_plugin_pods: watch::Receiver<BTreeSet<PodName>>,
    /// Held from finding a static vNPU free until its lease is taken.
    pub static_vnpu_lock: Arc<Mutex<()>>,
}

/// Claims can be served once kubelet has registered the driver and its slices are published.
pub struct Readiness {
    pub why_unregistered: Option<String>,
    pub why_unpublished: Option<String>,
}

impl Readiness {
    pub fn registration(&self) -> Registration {
        match self.why_unregistered.as_ref().or(self.why_unpublished.as_ref()) {
            Some(why) => Registration::Unregistered(why.clone()),
            None => Registration::Registered,
        }
    }
}
