//! Why a pod has no node.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::facts::{Facts, Subject};
use super::node_health::{counted, has_agent, is_paused};
use super::report::{Cause, Finding, Report, ask_for, shortened, some_of};
use super::requests::{self, Requests, allocatable, capacity, offered_by};
use super::{claims, node_fit, room};

const WHOLE_CHIPS: [&str; 4] =
    ["huawei.com/Ascend910", "huawei.com/Ascend310P", "huawei.com/Ascend310", "huawei.com/npu"];

pub fn explain(facts: &Facts, pod: &Subject, report: &mut Report) {
    report.scheduler = scheduler_message(facts, pod);
    let gates: Vec<_> =
        pod.spec.scheduling_gates.iter().flatten().map(|gate| gate.name.clone()).collect();
    if !gates.is_empty() {
        report.findings.push(Finding::new(
            Cause::SchedulingGate,
            format!(
                "No scheduler looks at the pod while it has the scheduling gate {}.",
                some_of(&gates)
            ),
            "Ask the system that set the gate, such as a job queue, what it waits for.",
        ));
        return;
    }
    if report.scheduler.is_none() {
        report.findings.push(Finding::new(
            Cause::NoScheduler,
            format!("The scheduler {} has said nothing about the pod.", pod.scheduler()),
            "If the pod is new, wait a moment. Otherwise check the spelling of its schedulerName, and that this scheduler runs.",
        ));
        return;
    }
    let requests = requests::of(&pod.spec);
    claims::explain_pending(facts, pod, report);
    match &facts.nodes {
        _ if requests.is_empty() => {}
        Some(nodes) => explain_with_nodes(facts, pod, &requests, nodes, report),
        None => {
            report.findings.extend(from_scheduler_alone(&requests, report.scheduler.as_deref()))
        }
    }
    if report.findings.is_empty() {
        let message = "What could be read does not show why the scheduler waits.";
        report.findings.push(Finding::new(Cause::NotTheChips, message, "Read its words below."));
    }
}

fn scheduler_message(facts: &Facts, pod: &Subject) -> Option<String> {
    let mut conditions = pod.status.conditions.iter().flatten();
    let refusal = conditions.find(|condition| condition.type_ == "PodScheduled");
    let own = refusal
        .and_then(|refusal| refusal.message.as_deref())
        .or(facts.latest_message("FailedScheduling"));
    let said: Vec<_> =
        own.into_iter().chain(facts.group_message.as_deref()).map(shortened).collect();
    (!said.is_empty()).then(|| said.join(" Of its group: "))
}

fn explain_with_nodes(
    facts: &Facts,
    pod: &Subject,
    requests: &Requests,
    nodes: &[Node],
    report: &mut Report,
) {
    let is_known = |resource: &&String| nodes.iter().any(|node| capacity(node, resource).is_some());
    if let Some(unknown) = requests.keys().find(|resource| !is_known(resource)) {
        report.findings.push(unknown_resource(unknown, nodes));
        report
            .findings
            .extend(node_fit::sort_out(&pod.spec, nodes.iter().filter(|node| is_paused(node))).1);
        return;
    }
    let has_resources = |node: &&Node| requests.keys().all(|name| capacity(node, name).is_some());
    // The size of a node that offers nothing at present is not known.
    let is_idle = |node: &Node| requests.keys().any(|name| capacity(node, name) == Some(0));
    let candidates: Vec<_> = nodes
        .iter()
        .filter(has_resources)
        .filter(|node| is_idle(node) || room::is_large_enough(node, requests))
        .collect();
    if candidates.iter().all(|node| is_idle(node)) {
        report.findings.extend(too_many(requests, nodes, candidates.is_empty()));
    }
    let (open, obstacles) = node_fit::sort_out(&pod.spec, candidates);
    // The agent's label outlives it, while kubelet soon offers none of the chips.
    let is_down = |node: &&Node| {
        let offers_none = requests.keys().any(|name| allocatable(node, name) == 0);
        is_idle(node) || (offers_none && counted(node, "healthy") > Some(0))
    };
    let (down, serving): (Vec<_>, Vec<_>) = open.into_iter().partition(is_down);
    room::explain(facts, pod, &serving, report);
    let down: Vec<_> = down.into_iter().map(ResourceExt::name_any).collect();
    if let Some(first) = down.first() {
        let message = format!(
            "At present {} can offer none of this resource. The agent is not running there, or serves the chips under another name.",
            some_of(&down)
        );
        let next = format!("{}.", ask_for("doctor", first));
        report.findings.push(Finding::new(Cause::AgentDown, message, next).on(down));
    }
    report.findings.extend(obstacles);
}

fn in_service(node: &Node) -> impl Iterator<Item = &String> {
    offered_by(node).filter(|name| capacity(node, name) > Some(0))
}

fn unknown_resource(resource: &str, nodes: &[Node]) -> Finding {
    let offered =
        Vec::from_iter(nodes.iter().flat_map(in_service).cloned().collect::<BTreeSet<_>>());
    let is_for_claims =
        |node: &Node| has_agent(node) && !is_paused(node) && in_service(node).next().is_none();
    let mut next = if offered.is_empty() {
        "No node offers devices by name. Ask an administrator whether npu-agent is installed and running.".to_owned()
    } else {
        format!("Create the pod again with a name that nodes offer: {}.", offered.join(", "))
    };
    if nodes.iter().any(is_for_claims) {
        next += " Some nodes run the agent and offer no name, as with DRA, where a pod asks through a ResourceClaim.";
    }
    Finding::new(Cause::UnknownResource, format!("No node offers {resource}."), next)
}

/// `is_certain` if no node of unknown size could be the one that is large enough.
fn too_many(requests: &Requests, nodes: &[Node], is_certain: bool) -> Option<Finding> {
    let most =
        |resource| nodes.iter().filter_map(|node| capacity(node, resource)).max().unwrap_or(0);
    let excess = requests.iter().find(|(resource, count)| (1..**count).contains(&most(resource)));
    let message = match excess {
        Some((resource, count)) => format!(
            "The pod asks for {count} {resource}, and the largest node has {}. A pod cannot span nodes.",
            most(resource)
        ),
        None if is_certain => format!("No one node has {}.", requests::describe(requests)),
        None => return None,
    };
    Some(Finding::new(
        Cause::TooManyChips,
        message,
        "Ask for fewer, or split the job into several pods.",
    ))
}

/// For a user who may not list nodes.
fn from_scheduler_alone(requests: &Requests, scheduler: Option<&str>) -> Vec<Finding> {
    let said = scheduler.unwrap_or_default();
    let ask_admin = "ask an administrator to run this command";
    let mut findings = Vec::new();
    for resource in requests.keys() {
        if let Some(meant) = misspelling_of(resource) {
            let message = format!("The agent never offers {resource}.");
            findings.push(Finding::new(
                Cause::UnknownResource,
                message,
                format!("Create the pod again with {meant}."),
            ));
        } else if said.contains(&format!("Insufficient {resource}")) {
            findings.push(Finding::new(
                Cause::ChipsUnavailable,
                format!("Nodes have too few free {resource}. The chips may be taken, faulty or paused, or no node may have that many, or that name."),
                format!("Check the name and the count. Then wait, or {ask_admin}, which then tells these apart."),
            ));
        }
    }
    if said.contains("taint") {
        let next = format!(
            "If those nodes are meant for you, add a toleration. To learn which, {ask_admin}."
        );
        findings.push(Finding::new(Cause::Taint, "Some nodes have a taint that the pod does not tolerate. They may be nodes without chips.", next));
    }
    if said.contains("selector") {
        let next =
            format!("Check its spelling. To compare it with the nodes' labels, {ask_admin}.");
        findings.push(Finding::new(
            Cause::Selector,
            "The pod's nodeSelector or affinity rules out some nodes.",
            next,
        ));
    }
    findings
}

/// The resource of whole chips that was probably meant, as by `huawei.com/ascend910b`.
fn misspelling_of(resource: &str) -> Option<&'static str> {
    // A suffix names a vNPU, a core or a kind of card.
    let stem = resource.split('-').next().unwrap_or_default();
    if WHOLE_CHIPS.contains(&stem) {
        return None;
    }
    let lower = stem.to_lowercase();
    WHOLE_CHIPS.into_iter().find(|known| lower.starts_with(&known.to_lowercase()))
}
