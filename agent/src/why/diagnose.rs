//! Puts the answer together, by the stage that the pod has reached.

use k8s_openapi::api::core::v1::Node;

use super::facts::{Facts, Subject};
use super::node_fit::Obstacle;
use super::node_health::{counted, is_paused, is_ready};
use super::report::{Cause, Finding, Report};
use super::{admission, chips, eviction, history, pending, requests, start};

pub fn diagnose(facts: &Facts) -> Report {
    let mut report = Report {
        namespace: facts.name.namespace.clone(),
        pod: facts.name.name.clone(),
        not_checked: facts.unread.clone(),
        ..Report::default()
    };
    let Some(pod) = &facts.pod else {
        let message = "Only its Events are left, and Kubernetes keeps those for about an hour.";
        let next = "If a controller has replaced it, ask about the new pod.";
        let mut findings = vec![Finding::new(Cause::Deleted, message, next)];
        findings.extend(eviction::evicted(facts));
        return Report {
            phase: "Deleted".to_owned(),
            summary: format!("Pod {} has been deleted.", facts.name),
            findings,
            history: history::of(facts, None),
            ..report
        };
    };
    report.phase = pod.phase().to_owned();
    report.node = pod.node().map(str::to_owned);
    report.chips = chips::of(facts, pod).into_iter().collect();
    report.summary = summary(facts, pod, &report.chips);
    let asks_for_chips = !requests::of(&pod.spec).is_empty() || pod.spec.resource_claims.is_some();
    if !asks_for_chips {
        report.findings.push(Finding::new(
            Cause::NoChipsRequested,
            "The pod asks for no chips, so it is given none.",
            "If it needs some, create it again with a limit such as `resources: {limits: {huawei.com/Ascend910: 1}}`.",
        ));
    }
    match pod.node() {
        None => pending::explain(facts, pod, &mut report),
        Some(node) if asks_for_chips => explain_bound(facts, pod, node, &mut report),
        Some(_) => {}
    }
    report
}

fn summary(facts: &Facts, pod: &Subject, chips: &[String]) -> String {
    let state = match pod.phase() {
        _ if pod.deleting => "is being deleted".to_owned(),
        ended @ ("Failed" | "Succeeded") => format!("has {ended}"),
        phase => format!("is {phase}"),
    };
    let place =
        pod.node().map_or(", with no node yet".to_owned(), |node| format!(" on node {node}"));
    let requests = requests::of(&pod.spec);
    let holdings = match chips {
        [] if requests.is_empty() => String::new(),
        [] => format!(" It asks for {}.", requests::describe(&requests)),
        _ => format!(" It was given {}.", chips.join(", ")),
    };
    format!("Pod {} {state}{place}.{holdings}", facts.name)
}

fn explain_bound(facts: &Facts, pod: &Subject, node: &str, report: &mut Report) {
    let refusal = admission::refusal(pod, node);
    let was_refused = refusal.is_some();
    report.findings.extend(refusal);
    if !was_refused {
        report.findings.extend(chips::explain(facts, pod, node));
        // An Event about a hold is outdated if the node shows nothing wrong with the pod's chips.
        let held = eviction::held(facts, pod, node).filter(|_| !report.findings.is_empty());
        report.findings.extend(eviction::evicted(facts).or(held));
        report.findings.extend(start::explain(facts, pod, node));
        report.findings.extend(eviction::unset_gate(pod, node));
    }
    if was_refused || !pod.has_ended() {
        let obstacle = match facts.node(node) {
            Some(node) if !is_ready(node) => Some(Obstacle::NotReady),
            Some(node) if is_paused(node) => Some(Obstacle::Paused),
            Some(node) if has_lost_agent(node, pod) => Some(Obstacle::AgentDown),
            None if facts.nodes.is_some() => Some(Obstacle::NotReady),
            _ => None,
        };
        report.findings.extend(obstacle.map(|obstacle| obstacle.finding(vec![node.to_owned()])));
    }
    if report.findings.iter().all(|finding| finding.cause == Cause::ChipWithheld) {
        report.findings.extend(start::other_trouble(pod));
    }
    // A refused pod got no chips, and any chip of the node may be why.
    let own = chips::of(facts, pod);
    report.history = history::of(facts, (!was_refused).then_some(&own));
    if was_refused {
        return;
    }
    if own.is_empty() && pod.phase() != "Pending" {
        report.not_checked.push(format!(
            "Which chips it has, and so their health: the pod does not record them. `kubectl npu status --node {node}` shows them. If it and the metrics name no pod, see `pod-resources` in `doctor`."
        ));
    }
    if !report.findings.iter().any(|finding| finding.cause == Cause::DevicePermission) {
        report.not_checked.extend(start::unchecked_group(pod));
    }
}

/// The agent's label outlives it, while kubelet soon offers none of the chips.
fn has_lost_agent(node: &Node, pod: &Subject) -> bool {
    let offers_none = |resource: &String| requests::allocatable(node, resource) == 0;
    counted(node, "healthy") > Some(0) && requests::of(&pod.spec).keys().any(offers_none)
}
