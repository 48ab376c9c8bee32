//! The node label that pauses the agent.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use npu_agent_engine::ProblemReporter;
use npu_agent_model::{OperatorEdit, PAUSED_LABEL, PauseSource, Snapshot, excerpt};

fn label_value(node: &Node) -> &str {
    node.labels().get(PAUSED_LABEL).map_or("false", String::as_str)
}

/// `None` if the label is neither `true` nor `false`.
pub fn is_labelled(node: &Node) -> Option<bool> {
    label_value(node).to_lowercase().parse().ok()
}

/// The edit that brings the core in line with the label. A value that is neither `true` nor `false`
/// changes nothing: it must neither take a node out nor open the driver under its installer.
pub fn edit(node: &Node, snapshot: &Snapshot, problem: &ProblemReporter) -> Option<OperatorEdit> {
    let labelled = is_labelled(node);
    problem.report(labelled.is_none().then(|| {
        let value = excerpt(label_value(node));
        format!("the label {PAUSED_LABEL} is ignored: {value:?} is not true or false")
    }));
    let applied = snapshot.pause.is_some_and(|pause| pause.by_label);
    let changed = labelled.filter(|labelled| *labelled != applied)?;
    Some(OperatorEdit::Paused(PauseSource::Label, changed))
}
