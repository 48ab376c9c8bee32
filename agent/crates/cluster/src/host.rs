//! The host's health on the Node object: its condition, its serial number, and the label that
//! turns it off.

use std::convert::Infallible;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use npu_agent_api::{Outcome, Reconciler, WriteResult, reconcile_loop};
use npu_agent_engine::policy::FromCluster;
use npu_agent_mindcluster::host_faults::ENABLE_LABEL;
use npu_agent_mindcluster::node_info::{NAMESPACE, SERIAL_ANNOTATION};
use npu_agent_mindcluster::policy_documents::HOST_LEVELS;
use npu_agent_model::{AlarmView, Impact, Origin, Source, Value as _};
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

use crate::condition::{self, Condition, conditions};
use crate::context::Context;
use crate::node_info;
use crate::policy::PolicySource;
use crate::watched::Watched;

pub const CONDITION: &str = "HostHealthy";
/// The ConfigMap that holds the levels of the host's alarms: namespace, name and keys.
pub const POLICY: PolicySource = (NAMESPACE, "mindx-dl-node-fault-config", &[HOST_LEVELS]);

const SET_CONDITION: &str = "set the host's condition";
const SET_SERIAL_NUMBER: &str = "set the serial number";

pub fn has_condition(node: &Node) -> bool {
    conditions(node).any(|condition| condition.type_ == CONDITION)
}

/// The entry that deletes the condition, in a strategic patch of `status.conditions`.
pub fn without_condition() -> Value {
    json!({"type": CONDITION, "$patch": "delete"})
}

/// `documents` and `enabled` are both told whether the node's label allows host health.
pub(crate) async fn reconcile_host(
    context: Context,
    documents: mpsc::Sender<FromCluster>,
    enabled: watch::Sender<Option<bool>>,
) -> Result<Infallible> {
    let node = Watched::listed(&context.api, context.watch_node("follow the node's label")).await?;
    reconcile_loop(HostWriter { context, node, documents, enabled }).await
}

struct HostWriter {
    context: Context,
    node: Watched<Node>,
    documents: mpsc::Sender<FromCluster>,
    enabled: watch::Sender<Option<bool>>,
}

impl Reconciler for HostWriter {
    async fn reconcile(&mut self) -> Result<Outcome> {
        self.node.refresh();
        let Some(node) = &mut self.node.current else {
            self.context.api.not_needed(SET_CONDITION);
            self.context.api.not_needed(SET_SERIAL_NUMBER);
            return Ok(Outcome::Settled);
        };
        let enabled = is_enabled(node);
        let before = self.enabled.send_replace(Some(enabled));
        if before != Some(enabled) {
            self.documents.send((ENABLE_LABEL, Some(enabled.to_string()))).await?;
        }
        match write_differences(&self.context, node, enabled).await {
            Ok(()) => Ok(Outcome::Settled),
            Err(_) => Ok(Outcome::Failed),
        }
    }

    async fn wait_for_change(&mut self) -> Result<()> {
        self.node.wait_for_change().await
    }
}

/// Without the label the `host-health` setting alone decides, as it does for the vendor's NodeD.
fn is_enabled(node: &Node) -> bool {
    node.labels().get(ENABLE_LABEL).is_none_or(|value| bool::parse(value) == Ok(true))
}

async fn write_differences(context: &Context, node: &mut Node, enabled: bool) -> WriteResult<()> {
    let snapshot = context.reader.current();
    let alarms = snapshot.alarms.get(&Source::Host);
    let condition = if !enabled {
        has_condition(node).then(without_condition)
    } else if alarms.is_none() && !has_condition(node) {
        // A host that has no BMC gets no condition.
        None
    } else {
        host_condition(alarms.map(Vec::as_slice)).patch(node, &context.now())
    };
    if let Some(condition) = condition {
        *node = write_condition(context, condition).await?;
    } else {
        context.api.not_needed(SET_CONDITION);
    }

    let serial_number = snapshot.origins.get(&Source::Host).and_then(Origin::serial_number);
    if enabled
        && let Some(serial_number) = serial_number
        && node.annotations().get(SERIAL_ANNOTATION) != Some(serial_number)
    {
        let patch = json!({"metadata": {"annotations": {SERIAL_ANNOTATION: serial_number}}});
        *node = context.patch_node(SET_SERIAL_NUMBER, patch).await?;
    } else {
        context.api.not_needed(SET_SERIAL_NUMBER);
    }
    Ok(())
}

/// `alarms` is `None` while the BMC cannot be read.
fn host_condition(alarms: Option<&[AlarmView]>) -> Condition {
    let (status, reason, message) = match alarms.map(serious_alarms) {
        None => ("Unknown", "BMCUnread", "the BMC's alarms are not known".to_owned()),
        Some(serious) if serious.is_empty() => {
            ("True", "NoHostFault", "the BMC has no serious alarm".to_owned())
        }
        Some(serious) => ("False", "HostFault", condition::message(&serious)),
    };
    Condition { kind: CONDITION, status, reason, message }
}

fn serious_alarms(alarms: &[AlarmView]) -> Vec<String> {
    let mut serious: Vec<_> = alarms
        .iter()
        .filter(|view| view.level.impact() > Impact::Report)
        .map(|view| format!("{} ({}) at {}", view.alarm.code, view.level, view.alarm.place))
        .collect();
    serious.sort();
    serious
}

/// If `host-health` is off, removes what was published while it was on.
pub(crate) async fn withdraw_if_off(context: &Context, node: &mut Node) -> WriteResult<()> {
    if context.config.host_health {
        return Ok(());
    }
    if !has_condition(node) {
        context.api.not_needed(SET_CONDITION);
        return Ok(());
    }
    if context.config.mindcluster {
        node_info::withdraw(context).await;
    }
    *node = write_condition(context, without_condition()).await?;
    Ok(())
}

async fn write_condition(context: &Context, condition: Value) -> WriteResult<Node> {
    context.patch_node_status(SET_CONDITION, json!({"conditions": [condition]})).await
}
