//! The host's health on the Node object: its condition, its serial number, and the label that
//! turns it off.

use std::convert::Infallible;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::warn;

use super::node_plan::{MANAGER, MAX_MESSAGE_CHARACTERS, condition_patch};
use super::{Session, node, node_info};
use npu_agent_api::retries;
use npu_agent_engine::clock::rfc3339;
use npu_agent_model::{AlarmView, Impact, Source};
use npu_agent_mindcluster::host_faults::ENABLE_LABEL;
use npu_agent_mindcluster::node_info::{NAMESPACE, SERIAL_ANNOTATION};
use npu_agent_mindcluster::policy_documents::HOST_LEVELS;
use npu_agent_engine::policy::FromCluster;

pub const CONDITION: &str = "HostHealthy";
/// The ConfigMap that holds the levels: namespace, name and keys.
pub const POLICY: (&str, &str, &[&str]) = (NAMESPACE, "mindx-dl-node-fault-config", &[HOST_LEVELS]);

pub(super) fn spawn(
    session: &Session,
    documents: &mpsc::Sender<FromCluster>,
    tasks: &mut JoinSet<Result<Infallible>>,
) {
    let (allowed, label) = watch::channel(None);
    tasks.spawn(keep(session.clone(), documents.clone(), allowed));
    if session.link.settings.mindcluster {
        tasks.spawn(node_info::keep(session.clone(), label));
        tasks.spawn(session.clone().follow_policy(POLICY, documents.clone()));
    }
}

/// Without the label the setting decides, as it does with today's NodeD.
fn enabled(node: &Node) -> bool {
    let label = node.labels().get(ENABLE_LABEL);
    label.is_none_or(|value| crate::config::Value::parse(value) == Ok(true))
}

pub fn has_condition(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|it| it.conditions.iter().flatten());
    conditions.any(|it| it.type_ == CONDITION)
}

pub fn without_condition() -> Value {
    json!({"type": CONDITION, "$patch": "delete"})
}

/// Status, reason and message.
fn verdict(alarms: Option<&Vec<AlarmView>>) -> (&'static str, &'static str, String) {
    let Some(alarms) = alarms else {
        return ("Unknown", "BMCUnread", "the BMC's alarms are not known".to_owned());
    };
    let serious = alarms.iter().filter(|it| it.level.impact() > Impact::Report);
    let mut serious: Vec<_> = serious
        .map(|it| format!("{} ({}) at {}", it.alarm.code, it.level, it.alarm.place))
        .collect();
    serious.sort();
    match serious.join("; ").chars().take(MAX_MESSAGE_CHARACTERS).collect::<String>() {
        none if none.is_empty() => ("True", "NoHostFault", "the BMC has no serious alarm".into()),
        message => ("False", "HostFault", message),
    }
}

async fn keep(
    session: Session,
    documents: mpsc::Sender<FromCluster>,
    allowed: watch::Sender<Option<bool>>,
) -> Result<Infallible> {
    let mut watched = node::watch(&session, "follow the node's label");
    let (mut changes, mut delays) = (session.link.api.changes(), retries());
    let mut current = watched.next().await?;
    loop {
        watched.refresh(&mut current);
        if let Some(node) = &mut current {
            let on = enabled(node);
            if allowed.send_replace(Some(on)) != Some(on) {
                documents.send((ENABLE_LABEL, Some(on.to_string()))).await?;
            }
            if reconcile(&session, node).await.is_err() {
                sleep(delays.jittered()).await;
                continue;
            }
        }
        delays.reset();
        session.changed(&mut changes, watched.update(&mut current)).await?;
    }
}

async fn reconcile(session: &Session, node: &mut Node) -> Result<(), Option<u16>> {
    let (reader, on) = (&session.link.reader, enabled(node));
    let snapshot = reader.current();
    let condition = match snapshot.alarms.get(&Source::Host) {
        _ if !on => has_condition(node).then(without_condition),
        // A host that has no BMC gets no condition.
        None if !has_condition(node) => None,
        alarms => condition_patch(node, CONDITION, verdict(alarms), &rfc3339(reader.clock.now())),
    };
    if let Some(condition) = condition {
        *node = write_condition(session, condition).await?;
    }
    let serial_number = snapshot.origins.get(&Source::Host).and_then(|it| it.serial_number());
    if on && serial_number.is_some() && node.annotations().get(SERIAL_ANNOTATION) != serial_number {
        let patch = json!({"metadata": {"annotations": {SERIAL_ANNOTATION: serial_number}}});
        let (nodes, options, patch) = (nodes(session), options(), Patch::Merge(patch));
        let request = nodes.patch(&session.node, &options, &patch);
        *node = session.link.api.write("set the serial number", request).await?;
    }
    Ok(())
}

/// Withdraws the verdict that was published before `host-health` was turned off.
pub(super) async fn retire(session: &Session, node: &mut Node) -> Result<(), Option<u16>> {
    if session.link.settings.host_health || !has_condition(node) {
        return Ok(());
    }
    // Once only, since the permission may have gone with the setting.
    if session.link.settings.mindcluster
        && let Err(why) = node_info::withdraw(session).await
    {
        let name = node_info::name(&session.node);
        warn!(why, "host-health is off; if the ConfigMap {NAMESPACE}/{name} exists, delete it");
    }
    write_condition(session, without_condition()).await.map(|written| *node = written)
}

fn nodes(session: &Session) -> kube::Api<Node> {
    kube::Api::all(session.client.clone())
}

fn options() -> PatchParams {
    PatchParams { field_manager: Some(MANAGER.to_owned()), ..Default::default() }
}

async fn write_condition(session: &Session, condition: Value) -> Result<Node, Option<u16>> {
    let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
    let (nodes, options) = (nodes(session), options());
    let request = nodes.patch_status(&session.node, &options, &patch);
    session.link.api.write("set the host's condition", request).await
}
