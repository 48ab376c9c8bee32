//! Joins what is known about one node.

use std::collections::BTreeMap;

use npu_agent_model::{Impact, Level};
use serde::Serialize;

use super::agent::{Agent, AgentPod, AgentPods, AgentState};
use super::ids::is_ascend_resource;
use super::inferred;
use super::node::{NodeFacts, NodeState};
use super::report::{Fault, Report};
use crate::summary::{Reason, Resource, Summary};

/// A row of `fleet --json`. Scripts read it: add fields, and change none.
#[derive(Debug, Serialize)]
pub struct Member {
    pub node: String,
    pub state: NodeState,
    /// Unix seconds.
    pub not_ready_since: Option<u64>,
    pub agent: Agent,
    /// Whether the node is ready and its agent is reporting. If not, no chip counts as fit or
    /// free, and the lists are only what was last reported.
    pub current: bool,
    /// Somebody has to look at this node.
    pub trouble: bool,
    pub model: String,
    pub driver: Option<String>,
    /// These three count the Ascend chips, or on a node without any, the other devices.
    pub chips: usize,
    pub fit: usize,
    pub free: Option<usize>,
    pub resources: Vec<Resource>,
    /// Chips that work must leave.
    pub faulty: Vec<String>,
    pub separated: Vec<String>,
    /// Chips that take no new work, while running work may stay.
    pub held: Vec<String>,
    pub network_unhealthy: Vec<String>,
    /// Chips that a reset should repair, and that are not being reset.
    pub awaiting_reset: Vec<String>,
    pub faults: Vec<Fault>,
    pub reasons: Vec<Reason>,
    /// By chip, for the chips that have a reason.
    pub pods: BTreeMap<String, Vec<String>>,
    /// The message of the node's condition, if chips are unfit.
    pub message: Option<String>,
    /// Anything else that a reader should know.
    pub notes: Vec<String>,
    /// The node has no summary, so nothing in it names the chips' pods.
    #[serde(skip)]
    pub(super) inferred: bool,
}

impl Member {
    /// `has_slices` says that the node has ResourceSlices of the agent's DRA driver.
    pub(super) fn of(
        mut node: NodeFacts,
        report: Option<Report>,
        pods: &AgentPods,
        has_slices: bool,
    ) -> Self {
        let vendor = runs_vendors_plugin(&node, report.as_ref(), pods.on(&node.name));
        if vendor {
            node.forget_agent();
        }
        let agent = Agent::of(&node, pods, node.offers_ids() || has_slices, vendor);
        let current = agent.is_reporting();
        let report = report.filter(|report| report.by_agent != vendor);
        let inferred = node.summary.is_none();
        let (mut summary, report) = match node.summary.take() {
            Some(summary) => {
                let report = report.filter(|_| summary.mindcluster);
                (summary, report)
            }
            None => inferred::summary(&node, report),
        };
        let faults = match report {
            Some(report) => add_report(&mut summary, report),
            None => faults_among(&summary.reasons, Vec::new()),
        };

        let mut notes = Vec::new();
        for resource in &mut summary.resources {
            let offered = node.allocatable.get(&resource.name).copied().unwrap_or(0);
            if !current {
                resource.free = Some(0);
                resource.limit_fit(0);
            } else if resource.whole && offered < resource.fit {
                let Resource { name, fit, .. } = &resource;
                notes.push(format!(
                    "Kubelet offers {offered} of {name}, and the agent last reported {fit} fit"
                ));
                resource.limit_fit(offered);
            }
        }
        if current && node.asked_to_pause && agent.state != AgentState::Paused {
            notes.push("The node has the label npu-agent.io/paused, and has not paused".to_owned());
        }
        if summary.truncated {
            notes.push("Some details are left out; `npu-agent status` has them all".to_owned());
        }

        let has_ascend = summary.resources.iter().any(|found| is_ascend_resource(&found.name));
        let counted = || {
            summary.resources.iter().filter(|found| is_ascend_resource(&found.name) == has_ascend)
        };
        let unfit_condition = node.condition.filter(|condition| condition.status == "False");
        let mut member = Self {
            node: node.name,
            state: node.state,
            not_ready_since: node.not_ready_since,
            agent,
            current,
            trouble: false,
            model: counted().next().map_or(node.model, |first| first.model.clone()),
            driver: summary.driver,
            chips: counted().map(|resource| resource.chips).sum(),
            fit: counted().map(|resource| resource.fit).sum(),
            free: counted().map(|resource| resource.free).sum(),
            awaiting_reset: awaiting_reset(&summary.faulty, &summary.reasons),
            resources: summary.resources,
            faulty: summary.faulty,
            separated: summary.separated,
            held: summary.held,
            network_unhealthy: summary.network_unhealthy,
            faults,
            reasons: summary.reasons,
            pods: summary.pods,
            message: unfit_condition.and_then(|condition| condition.message),
            notes,
            inferred,
        };
        member.trouble = member.has_trouble();
        member
    }

    /// The number of devices of all resources that are not known to be fit.
    pub fn unfit(&self) -> usize {
        self.resources.iter().map(|resource| resource.chips - resource.fit).sum()
    }

    fn has_trouble(&self) -> bool {
        self.state != NodeState::Ready
            || self.agent.state != AgentState::Running
            || self.resources.is_empty()
            || self.unfit() > 0
            || !self.network_unhealthy.is_empty()
            || !self.notes.is_empty()
            || self.reasons.iter().any(|reason| reason.known_level() != Some(Level::NotHandle))
    }
}

/// An agent's labels and summary stay on the node after the vendor's plugin has replaced it, and
/// the agent can run in the vendor's DaemonSet. The ConfigMap shows which of them wrote last.
fn runs_vendors_plugin(node: &NodeFacts, report: Option<&Report>, pod: Option<&AgentPod>) -> bool {
    let ignores_report = node.summary.as_ref().is_some_and(|summary| !summary.mindcluster);
    match (pod, report) {
        (Some(pod), _) if !pod.in_vendors_daemon_set => false,
        (None, Some(_)) if ignores_report => false,
        (_, Some(report)) => !report.by_agent,
        (Some(_), None) => node.summary.is_none() && node.healthy_label.is_none(),
        (None, None) => node.summary.is_none() && node.healthy_label.is_none() && node.offers_ids(),
    }
}

/// Adds the codes that only the report has, such as harmless ones, and returns all faults.
fn add_report(summary: &mut Summary, report: Report) -> Vec<Fault> {
    for mut reason in report.reasons {
        let Some(chip) = reason.chips.pop() else { continue };
        let is_same = |known: &Reason| known.code == reason.code && known.chips.contains(&chip);
        if !summary.reasons.iter().any(is_same) {
            summary.add_reason(&chip, reason);
        }
    }
    faults_among(&summary.reasons, report.faults)
}

/// Adds an entry to `faults` for each chip that has a code and no entry yet.
fn faults_among(reasons: &[Reason], mut faults: Vec<Fault>) -> Vec<Fault> {
    let reported = faults.len();
    for reason in reasons {
        let (Some(code), Some(level)) = (&reason.code, &reason.level) else { continue };
        for chip in &reason.chips {
            match faults.iter().position(|fault| fault.chip == *chip) {
                Some(index) if index < reported || faults[index].codes.contains(code) => {}
                Some(index) => {
                    let fault = &mut faults[index];
                    fault.codes.push(code.clone());
                    let levels = Level::ALL.iter().copied();
                    let both =
                        levels.filter(|known| known.name() == level || known.name() == fault.level);
                    if let Some(worst) = both.reduce(Level::worse) {
                        fault.level = worst.to_string();
                    }
                }
                None => faults.push(Fault {
                    chip: chip.clone(),
                    codes: vec![code.clone()],
                    level: level.clone(),
                }),
            }
        }
    }
    faults
}

fn awaiting_reset(faulty: &[String], reasons: &[Reason]) -> Vec<String> {
    let awaits = |chip: &&String| {
        let own = || reasons.iter().filter(|reason| reason.chips.contains(chip));
        let has = |kind: &str| own().any(|reason| reason.kind == kind);
        let evicting = || {
            own().filter_map(Reason::known_level).filter(|level| level.impact() == Impact::Evict)
        };
        // A reset is of no use to a chip that would still be faulty afterwards.
        let curable = evicting().next().is_some() && evicting().all(Level::wants_reset);
        has("unrepaired") || (curable && !has("resetting"))
    };
    faulty.iter().filter(awaits).cloned().collect()
}
