//! Passes the policy documents in the vendor's ConfigMaps on to the engine.

use std::collections::BTreeMap;
use std::convert::Infallible;

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ListParams;
use npu_agent_api::{ReadRetries, is_forbidden, jitter, watch};
use npu_agent_engine::policy::FromCluster;
use npu_agent_mindcluster::policy_documents::{LEVELS, REPEAT_OFFENDERS, RULES, SWITCH_LEVELS};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout_at};

use crate::context::Context;

/// A ConfigMap's namespace and name, and the keys that hold documents.
pub type PolicySource = (&'static str, &'static str, &'static [&'static str]);

type Data = BTreeMap<String, String>;

pub(crate) const FAULT_POLICY: PolicySource =
    ("kube-system", "mindx-dl-fault-config", &[LEVELS, RULES, SWITCH_LEVELS]);
pub(crate) const CLUSTERD_POLICY: PolicySource =
    ("cluster-system", "clusterd-config-cm", &[REPEAT_OFFENDERS]);

/// The ConfigMaps that hold the policy for chips and switches.
pub const POLICY: [PolicySource; 2] = [FAULT_POLICY, CLUSTERD_POLICY];

/// Reads the ConfigMap at once and then every few minutes, as ClusterD reads its own. That saves a
/// watch on every node, and is soon enough for a rule that counts faults over hours.
pub async fn poll_policy(
    context: Context,
    (namespace, name, keys): PolicySource,
    documents: mpsc::Sender<FromCluster>,
) -> Result<Infallible> {
    let mut retries = ReadRetries::new(&context.api);
    let mut last_sent = None;
    loop {
        let Ok(map) = context.api.read(name, read(&context, namespace, name)).await else {
            retries.wait().await;
            continue;
        };
        retries.reset();
        let data = map.and_then(|map| map.data).unwrap_or_default();
        if last_sent.as_ref() != Some(&data) {
            send(&data, keys, &documents).await?;
            last_sent = Some(data);
        }
        wait_for_next_read(&context).await;
    }
}

/// Lists from the API server's cache. Some of the vendor's roles allow only `get`.
async fn read(context: &Context, namespace: &str, name: &str) -> kube::Result<Option<ConfigMap>> {
    let maps = context.config_maps(namespace);
    let by_name = ListParams::default().fields(&format!("metadata.name={name}")).match_any();
    match maps.list(&by_name).await {
        Err(error) if context.api.has_vendor_role && is_forbidden(&error) => {
            maps.get_opt(name).await
        }
        listed => Ok(listed?.items.pop()),
    }
}

/// A chip that is not offered shortens the wait, since the rule may be about to apply to it.
async fn wait_for_next_read(context: &Context) {
    let intervals = context.config.timing.intervals();
    let latest = Instant::now() + jitter::just_under(intervals.rare_policy_poll);
    sleep(jitter::just_under(intervals.policy_poll)).await;
    let mut snapshots = context.reader.snapshot.clone();
    let trouble = snapshots.wait_for(|snapshot| snapshot.chips.iter().any(|chip| !chip.offered()));
    let _ = timeout_at(latest, trouble).await;
}

/// Follows the ConfigMap with a watch, so that an edit applies at once.
pub async fn watch_policy(
    context: Context,
    (namespace, name, keys): PolicySource,
    documents: mpsc::Sender<FromCluster>,
) -> Result<Infallible> {
    let interval = context.config.timing.intervals().policy_poll;
    let maps = context.config_maps(namespace);
    let mut watch = watch::object(&context.api, name, maps, name, interval);
    loop {
        let data = watch.next().await?.and_then(|map| map.data).unwrap_or_default();
        send(&data, keys, &documents).await?;
    }
}

async fn send(
    data: &Data,
    keys: &[&'static str],
    documents: &mpsc::Sender<FromCluster>,
) -> Result<()> {
    for key in keys {
        documents.send((key, data.get(*key).cloned())).await?;
    }
    Ok(())
}
