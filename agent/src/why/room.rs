//! Why the nodes that would take a pod have too few free chips for it, or why it waits although
//! one has enough.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::facts::{Facts, Neighbours, Subject};
use super::node_health::{Severity, Trouble, counted, troubles};
use super::report::{Cause, Finding, Report, ask_for, some_of};
use super::requests::{self, Requests, allocatable, capacity};
use super::{chips, node_fit};

/// Each costs two requests. A list of every pod would take minutes in a large cluster.
const MAX_INSPECTED: usize = 20;

pub fn is_large_enough(node: &Node, requests: &Requests) -> bool {
    requests.iter().all(|(resource, count)| capacity(node, resource) >= Some(*count))
}

/// The nodes whose pods are worth reading: half of them those with the most free chips, and then
/// those with unfit chips.
pub fn nodes_to_inspect(pod: &Subject, nodes: &[Node]) -> Vec<String> {
    let requests = requests::of(&pod.spec);
    let is_open = |node: &&Node| {
        !requests.is_empty()
            && is_large_enough(node, &requests)
            && node_fit::obstacle(&pod.spec, node).is_none()
    };
    let mut open: Vec<_> = nodes.iter().filter(is_open).collect();
    open.sort_by_key(|node| Reverse(counted(node, "largest-free-group")));
    if let Some(others) = open.get_mut(MAX_INSPECTED / 2..) {
        let has_all = |node: &Node| {
            requests.keys().all(|name| Some(allocatable(node, name)) == capacity(node, name))
        };
        others.sort_by_key(|node| has_all(node));
    }
    open.iter().take(MAX_INSPECTED).map(|node| node.name_any()).collect()
}

/// One resource on one node.
struct Room<'a> {
    node: String,
    resource: &'a str,
    wanted: u64,
    capacity: u64,
    allocatable: u64,
    neighbours: &'a Neighbours,
}

impl Room<'_> {
    fn request_of(&self, pod: &Subject) -> u64 {
        requests::of(&pod.spec).get(self.resource).copied().unwrap_or(0)
    }

    fn used(&self) -> u64 {
        self.neighbours
            .pods
            .iter()
            .map(|(_, pod)| self.request_of(pod))
            .fold(0, u64::saturating_add)
    }

    fn free(&self) -> u64 {
        self.allocatable.saturating_sub(self.used())
    }

    /// The scheduler subtracts such a chip twice: as unhealthy, and as part of its pod's request.
    fn pods_on_faulty_chips(&self, troubles: &[Trouble]) -> Option<Finding> {
        let (mut pods, mut sentences, mut held) = (Vec::new(), Vec::new(), 0_u64);
        for (name, pod) in self.neighbours.pods.iter().filter(|(_, pod)| self.request_of(pod) > 0) {
            let own = chips::annotated(pod);
            // A withheld chip stays healthy for kubelet until its pod begins to end.
            let least = if pod.deleting { Severity::Withheld } else { Severity::Faulty };
            let mut bad = troubles.iter().filter(|trouble| trouble.severity >= least);
            if let Some(Trouble { chip, why, .. }) = bad.find(|trouble| own.contains(&trouble.chip))
            {
                let state = if pod.deleting { ", which is being deleted," } else { "" };
                sentences.push(format!("{name}{state} has {chip} ({why})"));
                pods.push(name.to_string());
                held = held.saturating_add(self.request_of(pod));
            }
        }
        if pods.is_empty() {
            return None;
        }
        let after = self.allocatable.saturating_sub(self.used().saturating_sub(held));
        let bound = if self.neighbours.complete { "" } else { "at most " };
        let message = format!(
            "On {}, pods on faulty chips still count against the node: {}. The scheduler subtracts each such chip twice, so it sees room for {bound}{}. Without those pods it would see room for {bound}{after}.",
            self.node,
            some_of(&sentences),
            self.free(),
        );
        let next = format!(
            "Kubernetes does not end them by itself. Delete them, or ask their owners to: {}.",
            some_of(&pods)
        );
        Some(Finding {
            pods,
            ..Finding::new(Cause::PodsOnFaultyChips, message, next).on([&self.node])
        })
    }

    fn withheld(&self, troubles: &[Trouble]) -> Finding {
        let unfit = troubles.iter().filter(|trouble| trouble.severity > Severity::Network);
        let reasons: Vec<_> =
            unfit.map(|trouble| format!("{} ({})", trouble.chip, trouble.why)).collect();
        let reasons = if reasons.is_empty() {
            String::new()
        } else {
            format!(" Not offered: {}.", some_of(&reasons))
        };
        let Self { node, allocatable, capacity, resource, .. } = self;
        Finding::new(
            Cause::ChipsWithheld,
            format!("Node {node} offers only {allocatable} of its {capacity} {resource}.{reasons}"),
            format!(
                "{}, which says what each chip needs to be offered again.",
                ask_for("status", node)
            ),
        )
        .on([node])
    }
}

/// `open` are the nodes that are large enough and have no obstacle.
pub fn explain(facts: &Facts, pod: &Subject, open: &[&Node], report: &mut Report) {
    let requests = requests::of(&pod.spec);
    let (mut with_room, mut unknown, mut uninspected) = (Vec::new(), Vec::new(), 0);
    let (mut full, mut holders, mut most_free) = (Vec::new(), Vec::new(), 0);
    let mut findings = Vec::new();
    for node in open {
        let name = node.name_any();
        let Some(neighbours) = facts.neighbours.get(&name) else {
            uninspected += 1;
            continue;
        };
        let mut rooms = requests.iter().map(|(resource, wanted)| Room {
            node: name.clone(),
            resource,
            wanted: *wanted,
            capacity: capacity(node, resource).unwrap_or(0),
            allocatable: allocatable(node, resource),
            neighbours,
        });
        let troubles = troubles(Some(node), facts.device_info_of(&name));
        let Some(room) = rooms.clone().find(|room| room.free() < room.wanted) else {
            if neighbours.complete {
                with_room.push(*node);
            } else {
                findings.extend(
                    rooms
                        .find(|room| room.allocatable < room.capacity)
                        .map(|room| room.withheld(&troubles)),
                );
                unknown.push(name);
            }
            continue;
        };
        findings.extend(room.pods_on_faulty_chips(&troubles));
        if room.allocatable < room.capacity {
            findings.push(room.withheld(&troubles));
        }
        if room.allocatable >= room.wanted {
            let users = neighbours.pods.iter().filter(|(_, pod)| room.request_of(pod) > 0);
            holders.extend(users.map(|(name, _)| name.to_string()));
            most_free = most_free.max(room.free());
            full.push(name);
        }
    }
    findings.sort_by_key(|finding| finding.cause);
    report.findings.extend(despite_room(facts, pod, &with_room));
    report.findings.extend(findings);
    if !full.is_empty() {
        let message = format!(
            "Other pods have the chips of {}, which leaves at most {most_free} free on one node: {}.",
            some_of(&full),
            some_of(&holders)
        );
        let next = "Wait for a pod to end, and this one starts by itself. Or ask for fewer chips.";
        report.findings.push(Finding {
            pods: holders,
            ..Finding::new(Cause::ChipsTaken, message, next).on(full)
        });
    }
    if !unknown.is_empty() {
        report.findings.push(unknown_use(report.scheduler.as_deref(), &requests, unknown));
    }
    if uninspected > 0 {
        report.not_checked.push(format!(
            "The free chips of {uninspected} more nodes: only {MAX_INSPECTED} are read. `kubectl npu fleet` shows them all."
        ));
    }
}

/// Without other namespaces' pods, only the scheduler's words say whether the chips are taken.
fn unknown_use(scheduler: Option<&str>, requests: &Requests, nodes: Vec<String>) -> Finding {
    let lacks =
        |resource| scheduler.is_some_and(|said| said.contains(&format!("Insufficient {resource}")));
    let offer = format!("Enough chips are offered on {}", some_of(&nodes));
    let finding = if requests.keys().any(lacks) {
        Finding::new(
            Cause::ChipsUnavailable,
            format!(
                "{offer}, and the scheduler finds too few free. Pods that you may not see can hold them, also on faulty chips."
            ),
            "Wait for a pod to end, or ask an administrator to run this command, which then names those pods.",
        )
    } else {
        Finding::new(
            Cause::NotTheChips,
            format!("{offer}, and the scheduler does not say that chips are lacking."),
            "Read the scheduler's words below.",
        )
    };
    finding.on(nodes)
}

/// For the nodes that have enough free chips.
fn despite_room(facts: &Facts, pod: &Subject, nodes: &[&Node]) -> Vec<Finding> {
    let wanted = requests::of(&pod.spec).into_values().max().unwrap_or(0);
    let mut by_cause = BTreeMap::<_, Vec<_>>::new();
    for node in nodes {
        // The label counts whole chips, so it says nothing about a request for shares or cores.
        let counts_chips = counted(node, "healthy").is_some_and(|chips| wanted <= chips);
        let is_scattered = counted(node, "largest-free-group").is_some_and(|group| group < wanted);
        let cause = match facts.device_info.get(&node.name_any()) {
            _ if !pod.uses_volcano() => Cause::NotTheChips,
            Some(None) => Cause::VolcanoNoDeviceInfo,
            _ if counts_chips && is_scattered => Cause::VolcanoNoGroup,
            _ => Cause::VolcanoRefuses,
        };
        by_cause.entry(cause).or_default().push(node.name_any());
    }
    let describe = |(cause, nodes): (Cause, Vec<String>)| {
        let doctor = ask_for("doctor", nodes.first().map_or("NODE", String::as_str));
        let (but, next) = match cause {
            Cause::VolcanoNoDeviceInfo => (
                "but the ConfigMap from which Volcano learns of them is missing".to_owned(),
                format!("{doctor}, and read `rbac`. The setting `mindcluster` must be on."),
            ),
            Cause::VolcanoNoGroup => (
                format!("but no {wanted} of them are linked to each other, and Volcano places a pod only on such a group"),
                "Wait for a pod to end, or ask for fewer chips.".to_owned(),
            ),
            Cause::VolcanoRefuses => (
                "and Volcano has not used them".to_owned(),
                format!("Read its words below: the whole job must fit at once, its queue must have room, and each server takes only some counts of chips. If it counts too few chips, the agent may be unable to update its ConfigMap. {doctor}, and read `rbac`."),
            ),
            _ => (
                "so something else keeps the pod waiting, such as CPU, memory or a volume".to_owned(),
                "Read the scheduler's words below. If the chips have only just become free, wait a moment.".to_owned(),
            ),
        };
        Finding::new(cause, format!("Enough chips are free on {}, {but}.", some_of(&nodes)), next)
            .on(nodes)
    };
    by_cause.into_iter().map(describe).collect()
}
