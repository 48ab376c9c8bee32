//! Keeps the Node object true, and takes operators' edits from it.

use std::convert::Infallible;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use tokio::time::sleep;

use super::Session;
use super::node_plan::{self, LastApplied};
use npu_agent_api::{retries, watch};
use npu_agent_engine::clock::rfc3339;
use crate::config::Program;
use npu_agent_model::{Snapshot, OperatorEdit};
use npu_agent_mindcluster::{self, recover_labels};
use npu_agent_engine::ProblemKind;

const POLLS_PER_GET: u32 = 5;

pub fn watch(session: &Session, purpose: &'static str) -> watch::One<Node> {
    let nodes = kube::Api::<Node>::all(session.client.clone());
    let (api, settings) = (&session.link.api, &session.link.settings);
    if settings.program == Program::DevicePlugin {
        // The vendor's role may get a node, but neither list nor watch it.
        let interval = settings.poll_interval * POLLS_PER_GET;
        watch::polled(api, purpose, nodes, &session.node, interval)
    } else {
        watch::object(api, purpose, nodes, &session.node)
    }
}

pub async fn keep(session: Session) -> Result<Infallible> {
    let nodes = kube::Api::<Node>::all(session.client.clone());
    let mut watched = watch(&session, "watch the node");
    let (mut changes, mut delays) = (session.link.api.changes(), retries());
    let mut current = watched.next().await?;
    loop {
        watched.refresh(&mut current);
        let absent = current.is_none().then(|| format!("it has no node {:?}", session.node));
        session.link.api.report("find the node", absent);
        let written = match &mut current {
            Some(node) => reconcile(&session, &nodes, node).await,
            None => Ok(false),
        };
        match written {
            Err(_) => sleep(delays.jittered()).await,
            Ok(true) => sleep(session.link.settings.poll_interval).await,
            Ok(false) => {
                delays.reset();
                session.changed(&mut changes, watched.update(&mut current)).await?;
            }
        }
    }
}

fn edits(session: &Session, node: &Node, snapshot: &Snapshot) -> Vec<OperatorEdit> {
    let (mut cordoned, complaint) = node_plan::cordoned(node, snapshot);
    let before =
        snapshot.chips.iter().filter(|chip| chip.annotated).map(|chip| chip.device.id.clone());
    if complaint.is_some() {
        cordoned.extend(before.clone());
    }
    session.link.reader.notice(ProblemKind::CordonAnnotation, complaint);
    let mut words =
        Vec::from_iter((cordoned != before.collect()).then_some(OperatorEdit::Cordoned(cordoned)));
    if !session.link.settings.auto_stowing {
        let (written, vendors) = (LastApplied::of(node).recovering, mindcluster::view(snapshot));
        words.extend(recover_labels::edits(node.labels(), &written, &vendors));
    }
    words
}

/// Says whether anything was written.
async fn reconcile(
    session: &Session,
    nodes: &kube::Api<Node>,
    node: &mut Node,
) -> Result<bool, Option<u16>> {
    let link = &session.link;
    session.tell_core(edits(session, node, &link.reader.current())).await;
    let retired = super::host::retire(session, node).await;
    let snapshot = link.reader.current();
    let options =
        PatchParams { field_manager: Some(node_plan::MANAGER.to_owned()), ..Default::default() };
    if snapshot.chips.is_empty() {
        return Ok(false);
    }
    let patch =
        node_plan::patch(node, &snapshot, &link.api.pods().unwrap_or_default(), &link.settings);
    let status = node_plan::status_patch(node, &snapshot, &rfc3339(link.reader.clock.now()));
    let mut failure = retired.err();
    // Either may be forbidden alone.
    if let Some(patch) = &patch {
        let written = link
            .api
            .write("label the node", nodes.patch(&session.node, &options, &Patch::Merge(patch)))
            .await;
        failure = written.map(|written| *node = written).err().or(failure);
    }
    if let Some(status) = &status {
        *node = link
            .api
            .write(
                "set the node's condition",
                nodes.patch_status(&session.node, &options, &Patch::Strategic(status)),
            )
            .await?;
    }
    failure.map_or(Ok(patch.is_some() || status.is_some()), Err)
}
