//! What keeps a pod off a node, whether or not chips are free there.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint};
use kube::ResourceExt;

use super::node_health::{is_paused, is_ready};
use super::report::{Cause, Finding, ask_for, some_of};

const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    Paused,
    NotReady,
    AgentDown,
    Cordoned,
    /// As `kubectl taint` writes it.
    Taint(String),
    /// What the pod requires.
    Selector(String),
}

/// The first thing that the pod's owner would have to deal with.
pub fn obstacle(pod: &PodSpec, node: &Node) -> Option<Obstacle> {
    let spec = node.spec.clone().unwrap_or_default();
    let cordon =
        Taint { key: CORDON_TAINT.into(), effect: "NoSchedule".into(), ..Taint::default() };
    if is_paused(node) {
        return Some(Obstacle::Paused);
    }
    if let Some(requirement) = unmet_requirement(pod, node) {
        return Some(Obstacle::Selector(requirement));
    }
    if !is_ready(node) {
        return Some(Obstacle::NotReady);
    }
    if spec.unschedulable == Some(true) && !tolerates(pod, &cordon) {
        return Some(Obstacle::Cordoned);
    }
    let mut taints = spec.taints.iter().flatten();
    let taint =
        taints.find(|taint| taint.effect != "PreferNoSchedule" && !tolerates(pod, taint))?;
    let value =
        taint.value.iter().filter(|value| !value.is_empty()).map(|value| format!("={value}"));
    Some(Obstacle::Taint(format!("{}{}:{}", taint.key, String::from_iter(value), taint.effect)))
}

/// Returns the nodes that have no obstacle, and a finding for each obstacle that the others have.
pub fn sort_out<'a>(
    pod: &PodSpec,
    nodes: impl IntoIterator<Item = &'a Node>,
) -> (Vec<&'a Node>, Vec<Finding>) {
    let (mut open, mut closed) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for node in nodes {
        match obstacle(pod, node) {
            Some(obstacle) => closed.entry(obstacle).or_default().push(node.name_any()),
            None => open.push(node),
        }
    }
    (open, closed.into_iter().map(|(obstacle, nodes)| obstacle.finding(nodes)).collect())
}

impl Obstacle {
    pub fn finding(self, nodes: Vec<String>) -> Finding {
        let (named, first) = (some_of(&nodes), nodes.first().map_or("NODE", String::as_str));
        let finding = match self {
            Self::Paused => Finding::new(
                Cause::NodePaused,
                format!(
                    "The chips of {named} are paused for maintenance, such as a driver upgrade."
                ),
                "Wait for that to end. An administrator ends it by removing the node's label npu-agent.io/paused, or with `kubectl npu resume`.",
            ),
            Self::NotReady => Finding::new(
                Cause::NodeNotReady,
                format!("Kubernetes has {named} as not Ready."),
                "Tell an administrator. The machine or its kubelet is down.",
            ),
            Self::AgentDown => Finding::new(
                Cause::AgentDown,
                format!(
                    "The agent does not seem to be running on {named}, so what is known of its chips' health may be out of date."
                ),
                format!("{}.", ask_for("doctor", first)),
            ),
            Self::Cordoned => Finding::new(
                Cause::NodeCordoned,
                format!("An administrator has cordoned {named}."),
                "Wait, or ask when the node will take pods again.",
            ),
            Self::Taint(taint) => Finding::new(
                Cause::Taint,
                format!("The pod does not tolerate the taint {taint} on {named}."),
                advice_on_taint(&taint, first),
            ),
            Self::Selector(requirement) => Finding::new(
                Cause::Selector,
                format!("The pod requires {requirement}, which rules out {named}."),
                format!(
                    "Compare that with `kubectl get node {first} --show-labels`. {} if a label of the agent's is missing, and to read `api-server` and `rbac`.",
                    ask_for("doctor", first)
                ),
            ),
        };
        finding.on(nodes)
    }
}

fn advice_on_taint(taint: &str, node: &str) -> String {
    match taint.split(['=', ':']).next().unwrap_or_default() {
        "npu-agent.io/unfit" => format!("No chip there is offered. {}.", ask_for("status", node)),
        "node.kubernetes.io/disk-pressure" => {
            format!("The node's disk is nearly full. {}, and read `disk`.", ask_for("doctor", node))
        }
        key if key.starts_with("node.kubernetes.io/") => {
            "Kubernetes sets this while a node is in trouble. Tell an administrator.".to_owned()
        }
        key => format!(
            "If the node is meant for you, add `tolerations: [{{key: {key}, operator: Exists}}]` to the pod."
        ),
    }
}

fn tolerates(pod: &PodSpec, taint: &Taint) -> bool {
    let is_unset_or = |own: &Option<String>, wanted: &str| {
        own.as_deref().is_none_or(|own| own.is_empty() || own == wanted)
    };
    pod.tolerations.iter().flatten().any(|toleration| {
        let values = [&toleration.value, &taint.value].map(|value| value.as_deref().unwrap_or(""));
        is_unset_or(&toleration.key, &taint.key)
            && is_unset_or(&toleration.effect, &taint.effect)
            && (toleration.operator.as_deref() == Some("Exists") || values[0] == values[1])
    })
}

fn unmet_requirement(pod: &PodSpec, node: &Node) -> Option<String> {
    let mut selector = pod.node_selector.iter().flatten();
    if let Some((key, value)) = selector.find(|(key, value)| node.labels().get(*key) != Some(value))
    {
        return Some(format!("the node label {key}={value}"));
    }
    let affinity = pod.affinity.as_ref()?.node_affinity.as_ref()?;
    let required = affinity.required_during_scheduling_ignored_during_execution.as_ref()?;
    // One term that is met is enough.
    let unmet = required.node_selector_terms.iter().map(|term| unmet_in_term(term, node));
    Some(format!("the node affinity {}", unmet.collect::<Option<Vec<_>>>()?.join(" or ")))
}

fn unmet_in_term(term: &NodeSelectorTerm, node: &Node) -> Option<String> {
    let on_labels =
        term.match_expressions.iter().flatten().map(|rule| (rule, node.labels().get(&rule.key)));
    let on_name =
        term.match_fields.iter().flatten().map(|rule| (rule, node.metadata.name.as_ref()));
    let mut rules = on_labels.chain(on_name).peekable();
    if rules.peek().is_none() {
        return Some("of an empty term".to_owned());
    }
    let (rule, _) = rules.find(|(rule, value)| !is_met(rule, *value))?;
    let values = rule.values.as_deref().unwrap_or_default().join(",");
    Some(format!("`{}`", [&*rule.key, &rule.operator, &values].join(" ").trim_end()))
}

fn is_met(rule: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let listed = rule.values.as_deref().unwrap_or_default();
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(listed.first()));
    match rule.operator.as_str() {
        "In" => value.is_some_and(|value| listed.contains(value)),
        "NotIn" => value.is_none_or(|value| !listed.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(own, limit)| own > limit),
        "Lt" => numbers.is_some_and(|(own, limit)| own < limit),
        _ => false,
    }
}
