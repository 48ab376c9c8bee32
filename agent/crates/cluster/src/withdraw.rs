//! Takes back what the agent published about chips, from a node that no longer has any.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::PostParams;
use npu_agent_api::{Outcome, Reconciler, WriteResult, reconcile_loop};
use npu_agent_engine::{Backoff, NodeReader};
use npu_agent_mindcluster::device_info::{LABEL, NAME_PREFIX, NAMESPACE};
use npu_agent_mindcluster::separations;
use npu_agent_model::{DriverState, Snapshot};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tracing::{debug, info};

use crate::context::{Context, find};
use crate::node_plan::{CONDITION, HEALTHY_LABEL, LastApplied};
use crate::ownership::OwnedKeys;
use crate::summary;

const PURPOSE: &str = "withdraw from a node without chips";
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// Whether every driver has been tried, and no chip is known, not even from the state file.
pub(crate) fn has_no_chips(snapshot: &Snapshot) -> bool {
    !snapshot.drivers.is_empty()
        && snapshot.drivers.values().all(|driver| driver.state != DriverState::Opening)
        && snapshot.chips.is_empty()
        && snapshot.awaited.is_empty()
}

/// Returns if the node has no chips, and still has the labels of some. Most such nodes never had
/// any, and need no API server, so a failure to read the node is not reported.
pub(crate) async fn wait_until_needed(mut reader: NodeReader, node_name: &str) -> Result<()> {
    reader.snapshot.wait_for(|snapshot| has_no_chips(snapshot)).await?;
    let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
    loop {
        match needs_withdrawal(&reader, node_name).await {
            Ok(true) => return Ok(()),
            Ok(false) => return std::future::pending().await,
            Err(error) => debug!(why = format!("{error:#}"), "cannot read the node"),
        }
        sleep(backoff.jittered()).await;
    }
}

async fn needs_withdrawal(reader: &NodeReader, node_name: &str) -> Result<bool> {
    let nodes = kube::Api::<Node>::all(npu_agent_api::client().await?);
    let node = timeout(READ_TIMEOUT, find(reader.program, &nodes, node_name)).await??;
    Ok(node.is_some_and(|node| has_leftovers(&node, &reader.current())))
}

/// A host that still has devices keeps the summary that says why their driver does not load.
fn has_leftovers(node: &Node, snapshot: &Snapshot) -> bool {
    node.labels().contains_key(HEALTHY_LABEL)
        || (snapshot.idle() && node.annotations().contains_key(summary::ANNOTATION))
}

/// Reads the node once each time that it turns out to have no chips.
pub(crate) async fn reconcile_withdrawal(context: Context) -> Result<Infallible> {
    reconcile_loop(Withdrawal { context, done: false }).await
}

struct Withdrawal {
    context: Context,
    done: bool,
}

impl Reconciler for Withdrawal {
    async fn reconcile(&mut self) -> Result<Outcome> {
        self.done = has_no_chips(&self.context.reader.current());
        if self.done && withdraw(&self.context).await.is_err() {
            return Ok(Outcome::Failed);
        }
        self.context.api.not_needed(PURPOSE);
        Ok(Outcome::Settled)
    }

    async fn wait_for_change(&mut self) -> Result<()> {
        let snapshots = &mut self.context.reader.snapshot;
        if self.done {
            snapshots.wait_for(|snapshot| !snapshot.chips.is_empty()).await?;
        }
        snapshots.wait_for(|snapshot| has_no_chips(snapshot)).await?;
        Ok(())
    }
}

/// The labels go last, since they show that there is something left to do.
async fn withdraw(context: &Context) -> WriteResult<()> {
    let node = context.fetch_node(PURPOSE).await?;
    if node.is_none_or(|node| !has_leftovers(&node, &context.reader.current())) {
        return Ok(());
    }
    if context.config.mindcluster {
        withdraw_device_info(context).await?;
    }
    let status = json!({"conditions": [{"type": CONDITION, "$patch": "delete"}]});
    let node = context.patch_node_status(PURPOSE, status).await?;
    let (patch, removed) = metadata_patch(&node);
    context.patch_node(PURPOSE, patch).await?;
    info!(removed = removed.join(", "), "the node has no chips any more");
    Ok(())
}

/// The role may not delete the ConfigMap. Without its label, ClusterD and Volcano no longer read it.
/// The separations stay, in case the chips come back.
async fn withdraw_device_info(context: &Context) -> WriteResult<()> {
    let name = format!("{NAME_PREFIX}{}", context.node_name);
    let maps = context.config_maps(NAMESPACE);
    let found = context.fetch(PURPOSE, maps.clone(), &name).await?;
    if let Some(mut map) = found.filter(|map| map.annotations().contains_key(separations::RECEIPT))
    {
        map.labels_mut().remove(LABEL.0);
        map.data.get_or_insert_default().retain(|key, _| separations::is_key(key));
        context.api.write(PURPOSE, maps.replace(&name, &PostParams::default(), &map)).await?;
    }
    Ok(())
}

/// A merge patch that removes the agent's labels, annotations and taints, and a list of them. The
/// node must have its managed fields, and the patch fails if it has changed since it was read.
pub fn metadata_patch(node: &Node) -> (Value, Vec<String>) {
    let OwnedKeys { labels, annotations } = OwnedKeys::of(node);
    let last_applied = LastApplied::of(node);
    let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    let (our_taints, other_taints): (Vec<_>, Vec<_>) = taints.partition(|taint| {
        last_applied.taints.contains(&(taint.key.clone(), taint.effect.clone()))
    });
    let mut removes = Vec::new();
    removes.extend(labels.iter().map(|key| format!("label {key}")));
    removes.extend(annotations.iter().map(|key| format!("annotation {key}")));
    removes.extend(our_taints.iter().map(|taint| format!("taint {}", taint.key)));
    let [labels, annotations] = [labels, annotations]
        .map(|keys| keys.into_iter().map(|key| (key, Value::Null)).collect::<BTreeMap<_, _>>());
    let version = node.resource_version();
    let metadata =
        json!({"resourceVersion": version, "labels": labels, "annotations": annotations});
    let mut patch = json!({"metadata": metadata});
    if !our_taints.is_empty() {
        patch["spec"] = json!({"taints": other_taints});
    }
    (patch, removes)
}
