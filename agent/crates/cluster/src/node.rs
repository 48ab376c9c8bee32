//! Reconciles the Node object's labels, annotations, taints and chip condition, and takes
//! operators' edits from it.

use std::collections::BTreeSet;
use std::convert::Infallible;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use npu_agent_api::{Outcome, Reconciler, allocatable_of, reconcile_loop};
use npu_agent_engine::{ProblemKind, ProblemReporter};
use npu_agent_mindcluster::recover_labels;
use npu_agent_model::{OperatorEdit, Snapshot};

use crate::context::Context;
use crate::node_plan::{self, LastApplied};
use crate::ownership::OwnedKeys;
use crate::watched::Watched;
use crate::{cordon, host, pause};

const READ: &str = "read the node";
const LABEL: &str = "label the node";
const SET_CONDITION: &str = "set the node's condition";

pub async fn reconcile_node(context: Context) -> Result<Infallible> {
    let watch = context.watch_node("watch the node");
    // An eviction waits for this, so it must not wait for the writer's pauses.
    let api = context.api.clone();
    let follow_allocatable = watch.follow(move |node| {
        api.update_schedulers_view(|view| view.allocatable = node.map(allocatable_of));
    });
    let may_evict = context.reader.recovery.may_evict();
    let node = Watched::listed(&context.api, watch).await?;
    let cordon_problem = context.engine.problems.reporter(ProblemKind::CordonAnnotation);
    let pause_problem = context.engine.problems.reporter(ProblemKind::PausedLabel);
    let writer = NodeWriter { context, node, cordon_problem, pause_problem };
    tokio::select! {
        ended = reconcile_loop(writer) => ended,
        ended = follow_allocatable, if may_evict => ended,
    }
}

struct NodeWriter {
    context: Context,
    node: Watched<Node>,
    cordon_problem: ProblemReporter,
    pause_problem: ProblemReporter,
}

impl Reconciler for NodeWriter {
    async fn reconcile(&mut self) -> Result<Outcome> {
        let context = &self.context;
        self.node.refresh();
        let Some(node) = &mut self.node.current else {
            let problem = format!("it has no node {:?}", context.node_name);
            context.api.report("find the node", Some(problem));
            self.cordon_problem.report(None);
            self.pause_problem.report(None);
            nothing_to_write(context);
            return Ok(Outcome::Settled);
        };
        context.api.report("find the node", None);
        let mut edits = chip_edits(context, node, &self.cordon_problem);
        edits.extend(pause::edit(node, &context.reader.current(), &self.pause_problem));
        context.apply_edits(edits).await;
        Ok(write_differences(context, node).await)
    }

    async fn wait_for_change(&mut self) -> Result<()> {
        self.node.wait_for_change().await
    }
}

fn chip_edits(
    context: &Context,
    node: &Node,
    cordon_problem: &ProblemReporter,
) -> Vec<OperatorEdit> {
    let snapshot = context.reader.current();
    if snapshot.chips.is_empty() {
        cordon_problem.report(None);
        return Vec::new();
    }
    let annotated = snapshot.chips.iter().filter(|chip| chip.annotated);
    let before: BTreeSet<_> = annotated.map(|chip| chip.device.id.clone()).collect();
    let (mut cordoned, problem) = cordon::cordoned(node, &snapshot);
    // An annotation with a typing error must not lift a cordon.
    if problem.is_some() {
        cordoned.extend(before.iter().cloned());
    }
    cordon_problem.report(problem);

    let mut edits = Vec::new();
    if cordoned != before {
        edits.push(OperatorEdit::Cordoned(cordoned));
    }
    if !context.config.auto_stowing {
        let last_applied = LastApplied::of(node).recovering;
        let vendor_view = npu_agent_mindcluster::view(&snapshot);
        edits.extend(recover_labels::edits(node.labels(), &last_applied, &vendor_view));
    }
    edits
}

async fn write_differences(context: &Context, node: &mut Node) -> Outcome {
    let mut failed = host::withdraw_if_off(context, node).await.is_err();
    let snapshot = context.reader.current();
    if snapshot.chips.is_empty() {
        return write_without_chips(context, node, &snapshot).await;
    }
    let pods = context.api.pods().unwrap_or_default();
    let mut owned = None;
    if node_plan::may_be_outdated(node, &snapshot, &context.config) {
        let Ok(Some(whole)) = context.fetch_node(READ).await else { return Outcome::Failed };
        owned = Some(OwnedKeys::of(&whole));
    } else {
        context.api.not_needed(READ);
    }
    let patch = node_plan::patch(node, owned, &snapshot, &pods, &context.config);
    let status_patch = node_plan::status_patch(node, &snapshot, &context.now());
    let differs = patch.is_some() || status_patch.is_some();

    // The role may forbid one of these writes and allow the other, so both are always tried.
    match patch {
        Some(patch) => match context.patch_node(LABEL, patch).await {
            Ok(written) => *node = written,
            Err(_) => failed = true,
        },
        None => context.api.not_needed(LABEL),
    }
    match status_patch {
        Some(patch) => match context.patch_node_status(SET_CONDITION, patch).await {
            Ok(written) => *node = written,
            Err(_) => failed = true,
        },
        None => context.api.not_needed(SET_CONDITION),
    }
    if failed {
        Outcome::Failed
    } else if differs {
        Outcome::RepeatAfter(context.config.timing.poll_interval)
    } else {
        Outcome::Settled
    }
}

async fn write_without_chips(context: &Context, node: &mut Node, snapshot: &Snapshot) -> Outcome {
    let Some(patch) = node_plan::patch_without_chips(node, snapshot) else {
        nothing_to_write(context);
        return Outcome::Settled;
    };
    let Ok(written) = context.patch_node(LABEL, patch).await else { return Outcome::Failed };
    *node = written;
    Outcome::RepeatAfter(context.config.timing.poll_interval)
}

fn nothing_to_write(context: &Context) {
    for purpose in [READ, LABEL, SET_CONDITION] {
        context.api.not_needed(purpose);
    }
}
