//! Reconciles MindCluster's node-info ConfigMap, which exists only while the host has a fault.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, PostParams};
use npu_agent_api::{Outcome, Reconciler, WriteResult, describe, reconcile_loop};
use npu_agent_mindcluster::device_info::LABEL;
use npu_agent_mindcluster::node_info::{
    NAME_PREFIX, NAMESPACE, REPORT, UPDATE_TIME, has_unseen_work, render,
};
use npu_agent_model::Source;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::warn;

use crate::context::Context;
use crate::ownership::MANAGER;
use crate::watched::Watched;

const WRITER_ANNOTATION: &str = "npu-agent.io/written-by";
const PURPOSE: &str = "write the node info";
const PAUSE_AFTER_WRITE: Duration = Duration::from_secs(1);

/// The name of a node's ConfigMap.
pub fn name(node: &str) -> String {
    format!("{NAME_PREFIX}{node}")
}

fn is_ours(map: &ConfigMap) -> bool {
    map.annotations().contains_key(WRITER_ANNOTATION)
}

/// Deletes a node's ConfigMap if the agent wrote it, and returns whether it did so.
pub async fn remove(maps: &kube::Api<ConfigMap>, node: &str) -> kube::Result<bool> {
    let by_name = ListParams::default().fields(&format!("metadata.name={}", name(node)));
    let ours = maps.list(&by_name).await?.iter().any(is_ours);
    if ours {
        maps.delete(&name(node), &DeleteParams::default()).await?;
    }
    Ok(ours)
}

/// Removes the ConfigMap after `host-health` was turned off. A failure is logged and not retried,
/// since the permission may have been removed along with the setting.
pub(crate) async fn withdraw(context: &Context) {
    let maps = context.config_maps(NAMESPACE);
    let limit = context.config.timing.answer_timeout;
    let why = match timeout(limit, remove(&maps, &context.node_name)).await {
        Ok(Ok(_)) => return,
        Ok(Err(error)) => describe(&error),
        Err(elapsed) => elapsed.to_string(),
    };
    let name = name(&context.node_name);
    warn!(why, "host-health is off; if the ConfigMap {NAMESPACE}/{name} exists, delete it");
}

/// `enabled` is whether the node's label allows host health, or `None` until the node has been
/// read. While the label forbids it, the ConfigMap may belong to the vendor's NodeD.
pub(crate) async fn reconcile_node_info(
    context: Context,
    mut enabled: watch::Receiver<Option<bool>>,
) -> Result<Infallible> {
    let watch =
        context.watch_config_map("watch the node info", NAMESPACE, &name(&context.node_name));
    // No alarm is remembered across a reboot. Wait for the BMC to be read, so that the ConfigMap is
    // not deleted as if the host had recovered.
    let mut snapshots = context.reader.snapshot.clone();
    let bmc_read = snapshots.wait_for(|snapshot| snapshot.alarms.contains_key(&Source::Host));
    tokio::select! {
        _ = timeout(context.config.timing.intervals().keep_host_alarms, bmc_read) => {}
        _ = enabled.wait_for(|enabled| *enabled == Some(false)) => {}
    }
    enabled.wait_for(Option::is_some).await?;
    let map = Watched::listed(&context.api, watch).await?;
    reconcile_loop(NodeInfoWriter { context, map, enabled }).await
}

struct NodeInfoWriter {
    context: Context,
    map: Watched<ConfigMap>,
    enabled: watch::Receiver<Option<bool>>,
}

impl Reconciler for NodeInfoWriter {
    async fn reconcile(&mut self) -> Result<Outcome> {
        self.map.refresh();
        let current = self.map.current.as_ref();
        let written = match self.wanted_report() {
            Some(report) if !current.is_some_and(|map| holds_report(map, &report)) => {
                self.write(report).await.map(Some)
            }
            None if current.is_some_and(is_ours) => self.delete().await.map(|_| None),
            _ => {
                self.context.api.not_needed(PURPOSE);
                return Ok(Outcome::Settled);
            }
        };
        let Ok(written) = written else { return Ok(Outcome::Failed) };
        self.map.current = written;
        Ok(Outcome::RepeatAfter(PAUSE_AFTER_WRITE))
    }

    async fn wait_for_change(&mut self) -> Result<()> {
        self.map.wait_for_change().await
    }
}

impl NodeInfoWriter {
    /// `None` if the agent should have no ConfigMap.
    fn wanted_report(&self) -> Option<String> {
        if *self.enabled.borrow() != Some(true) {
            return None;
        }
        let snapshot = self.context.reader.current();
        let pods = self.context.api.pods().unwrap_or_default();
        render(snapshot.alarms.get(&Source::Host)?, has_unseen_work(&snapshot, &pods))
    }

    async fn write(&self, report: String) -> WriteResult<ConfigMap> {
        let context = &self.context;
        let name = name(&context.node_name);
        let mut map = self.map.current.clone().unwrap_or_default();
        map.metadata.name = Some(name.clone());
        // A ConfigMap taken over from NodeD would otherwise be deleted with NodeD's DaemonSet.
        map.metadata.owner_references = None;
        map.labels_mut().insert(LABEL.0.to_owned(), LABEL.1.to_owned());
        map.annotations_mut().insert(WRITER_ANNOTATION.to_owned(), MANAGER.to_owned());
        map.data =
            Some([(REPORT.to_owned(), report), (UPDATE_TIME.to_owned(), context.now())].into());

        let maps = context.config_maps(NAMESPACE);
        let options = PostParams::default();
        if self.map.current.is_some() {
            context.api.write(PURPOSE, maps.replace(&name, &options, &map)).await
        } else {
            context.api.write(PURPOSE, maps.create(&options, &map)).await
        }
    }

    async fn delete(&self) -> WriteResult<bool> {
        let maps = self.context.config_maps(NAMESPACE);
        self.context.api.write(PURPOSE, remove(&maps, &self.context.node_name)).await
    }
}

fn holds_report(map: &ConfigMap, report: &String) -> bool {
    let labelled = map.labels().get(LABEL.0).is_some_and(|value| value == LABEL.1);
    let present = map.data.as_ref().and_then(|data| data.get(REPORT));
    is_ours(map) && labelled && present == Some(report)
}
