//! Passes the policy documents in the vendor's ConfigMaps on to the engine.

use std::convert::Infallible;

use anyhow::Result;
use npu_agent_api::watch;
use npu_agent_engine::policy::FromCluster;
use npu_agent_mindcluster::policy_documents::{LEVELS, REPEAT_OFFENDERS, RULES, SWITCH_LEVELS};
use tokio::sync::mpsc;

use crate::context::Context;

/// A ConfigMap's namespace and name, and the keys that hold documents.
pub type PolicySource = (&'static str, &'static str, &'static [&'static str]);

/// The ConfigMaps that hold the policy for chips and switches.
pub const POLICY: [PolicySource; 2] = [
    ("kube-system", "mindx-dl-fault-config", &[LEVELS, RULES, SWITCH_LEVELS]),
    ("cluster-system", "clusterd-config-cm", &[REPEAT_OFFENDERS]),
];

pub async fn watch_policy(
    context: Context,
    (namespace, name, keys): PolicySource,
    documents: mpsc::Sender<FromCluster>,
) -> Result<Infallible> {
    let interval = context.config.timing.intervals().policy_poll;
    let maps = context.config_maps(namespace);
    let mut watch = watch::object(&context.api, name, maps, name, interval);
    loop {
        let mut data = watch.next().await?.and_then(|map| map.data).unwrap_or_default();
        for key in keys {
            documents.send((key, data.remove(*key))).await?;
        }
    }
}
