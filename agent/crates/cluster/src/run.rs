//! Starts the tasks that the settings call for.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use npu_agent_api::Api;
use npu_agent_engine::policy::FromCluster;
use npu_agent_engine::{EngineHandle, NodeReader};
use npu_agent_model::{Input, OperatorEdit, PauseSource, Snapshot};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::config::ClusterConfig;
use crate::context::Context;
use crate::device_info::reconcile_device_info;
use crate::event_queue::EventQueue;
use crate::event_source::collect_events;
use crate::events::reconcile_events;
use crate::evictor::send_evictions;
use crate::host::{self, reconcile_host};
use crate::job_files::reconcile_job_files;
use crate::node::reconcile_node;
use crate::node_info::reconcile_node_info;
use crate::permit::keep_permit;
use crate::pod_annotator::reconcile_pod_annotations;
use crate::pod_ends::watch_pod_ends;
use crate::pods::watch_pods;
use crate::policy::{CLUSTERD_POLICY, FAULT_POLICY, poll_policy, watch_policy};
use crate::readiness_gate::reconcile_gates;
use crate::withdraw::{self, has_no_chips, reconcile_withdrawal};

/// Runs until a task fails. `documents` receives the policy that the cluster holds.
pub async fn run(
    config: ClusterConfig,
    api: Api,
    engine: EngineHandle,
    reader: NodeReader,
    documents: mpsc::Sender<FromCluster>,
) -> Result<()> {
    let Some(node_name) = config.node_name.clone() else {
        // Outside a cluster nobody can lift a cordon or a pause that came from the Node object.
        let edits = [
            OperatorEdit::Cordoned(BTreeSet::new()),
            OperatorEdit::Paused(PauseSource::Label, false),
        ];
        engine.send(edits.map(Input::Operator)).await;
        return std::future::pending().await;
    };
    let config = Arc::new(config);
    let mut tasks = JoinSet::new();
    let events = EventQueue::default();
    tasks.spawn(collect_events(
        config.clone(),
        api.clone(),
        reader.clone(),
        events.clone(),
        engine.clone(),
    ));

    let mut snapshots = reader.snapshot.clone();
    let needs_cluster = |snapshot: &Arc<Snapshot>| {
        config.host_health || has_all_chips(snapshot) || awaits_driver(snapshot)
    };
    tokio::select! {
        needed = snapshots.wait_for(needs_cluster) => drop(needed?),
        needed = withdraw::wait_until_needed(reader.clone(), &node_name) => needed?,
    }
    let client = api.connect().await;
    let context = Context { config: config.clone(), api, engine, reader, client, node_name };

    tasks.spawn(reconcile_withdrawal(context.clone()));
    if config.host_health {
        let (enabled_sender, enabled) = watch::channel(None);
        tasks.spawn(reconcile_host(context.clone(), documents.clone(), enabled_sender));
        if config.mindcluster {
            tasks.spawn(reconcile_node_info(context.clone(), enabled));
            tasks.spawn(watch_policy(context.clone(), host::POLICY, documents.clone()));
        }
    }
    // A host without devices watches nothing, unless it reports its own health. One whose driver is
    // still to be installed watches its node, for the label that pauses it.
    snapshots.wait_for(|snapshot| has_all_chips(snapshot) || awaits_driver(snapshot)).await?;
    tasks.spawn(reconcile_node(context.clone()));
    snapshots.wait_for(|snapshot| has_all_chips(snapshot)).await?;
    tasks.spawn(watch_pods(context.clone()));
    tasks.spawn(reconcile_events(context.clone(), events));
    tasks.spawn(watch_pod_ends(context.clone()));
    tasks.spawn(reconcile_gates(context.clone()));
    if context.reader.recovery.may_evict() {
        tasks.spawn(send_evictions(context.clone()));
    }
    if config.recovery.needs_permit() {
        tasks.spawn(keep_permit(context.clone()));
    }
    if config.mindcluster {
        tasks.spawn(reconcile_device_info(context.clone()));
        tasks.spawn(reconcile_pod_annotations(context.clone()));
        tasks.spawn(reconcile_job_files(context.clone()));
        tasks.spawn(watch_policy(context.clone(), FAULT_POLICY, documents.clone()));
        tasks.spawn(poll_policy(context.clone(), CLUSTERD_POLICY, documents));
    }
    bail!("a cluster task ended: {:?}", tasks.join_next().await)
}

/// Whether there are chips, and no stored chip is still awaited. A partial list is never published.
fn has_all_chips(snapshot: &Snapshot) -> bool {
    !snapshot.chips.is_empty() && snapshot.awaited.is_empty()
}

/// Whether the host has devices, and no driver has ever shown a chip.
fn awaits_driver(snapshot: &Snapshot) -> bool {
    has_no_chips(snapshot) && !snapshot.idle()
}
