//! The answer, as JSON and as text. Scripts read the JSON: add fields and causes, and change none.

use npu_agent_model::printable;
use serde::Serialize;

/// A sentence names at most this many nodes or pods. The JSON has them all.
const MAX_NAMED: usize = 5;
const MAX_QUOTED_CHARACTERS: usize = 1000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Deleted,
    NoChipsRequested,
    SchedulingGate,
    NoScheduler,
    UnknownResource,
    TooManyChips,
    Selector,
    NodePaused,
    NodeNotReady,
    NodeCordoned,
    Taint,
    AgentDown,
    PodsOnFaultyChips,
    ChipsWithheld,
    ChipsTaken,
    /// Too few chips are free, and it could not be read whether they are taken or withheld.
    ChipsUnavailable,
    VolcanoNoGroup,
    VolcanoNoDeviceInfo,
    VolcanoRefuses,
    ClaimMissing,
    ClaimUnmatched,
    ClaimNotPrepared,
    AdmissionNoHealthyChips,
    AdmissionChipUnfit,
    AdmissionVolcano,
    AdmissionVnpu,
    AdmissionOther,
    Cdi,
    DeviceNodeMissing,
    DevicePermission,
    ChipClaimedElsewhere,
    DriverLibrary,
    ChipFaulty,
    ChipWithheld,
    ChipNetwork,
    Evicted,
    EvictionHeld,
    GateUnset,
    /// Something is wrong, and nothing that was read points to the chips.
    NotTheChips,
}

#[derive(Serialize)]
pub struct Finding {
    pub cause: Cause,
    pub message: String,
    /// What to do about it.
    pub next: String,
    pub nodes: Vec<String>,
    /// Other pods that are in the way.
    pub pods: Vec<String>,
}

/// One Event about a chip of the pod.
#[derive(Serialize)]
pub struct Incident {
    pub time: Option<String>,
    #[serde(skip)]
    pub age: String,
    pub reason: String,
    pub message: String,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub namespace: String,
    pub pod: String,
    /// The pod's phase, or `Deleted`.
    pub phase: String,
    pub node: Option<String>,
    pub chips: Vec<String>,
    pub summary: String,
    /// The scheduler's own words, while the pod has no node.
    pub scheduler: Option<String>,
    /// Empty if nothing was found wrong.
    pub findings: Vec<Finding>,
    /// Oldest first.
    pub history: Vec<Incident>,
    pub not_checked: Vec<String>,
}

impl Finding {
    pub fn new(cause: Cause, message: impl Into<String>, next: impl Into<String>) -> Self {
        Self {
            cause,
            message: message.into(),
            next: next.into(),
            nodes: Vec::new(),
            pods: Vec::new(),
        }
    }

    pub fn on(self, nodes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { nodes: nodes.into_iter().map(Into::into).collect(), ..self }
    }
}

/// Such as `a, b, c, d, e and 7 more`.
pub fn some_of(names: &[String]) -> String {
    match names.split_at_checked(MAX_NAMED) {
        Some((named, rest)) if !rest.is_empty() => {
            format!("{} and {} more", named.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}

/// Another program's words, of bounded length.
pub fn shortened(words: &str) -> String {
    words.trim().chars().take(MAX_QUOTED_CHARACTERS).collect()
}

pub fn quoted(words: &str) -> String {
    format!("\"{}\"", shortened(words))
}

/// The next step where only an administrator can look further.
pub fn ask_for(command: &str, node: &str) -> String {
    format!("Ask an administrator to run `kubectl npu {command} --node {node}`")
}

impl Report {
    pub fn text(&self) -> String {
        let mut lines = vec![self.summary.clone()];
        if self.findings.is_empty() {
            let limit = if self.not_checked.is_empty() { "" } else { ", in what could be checked" };
            lines.extend([String::new(), format!("Nothing is wrong with its chips{limit}.")]);
        }
        for Finding { message, next, .. } in &self.findings {
            lines.extend([String::new(), format!("* {message}"), format!("  Next: {next}")]);
        }
        let history = self
            .history
            .iter()
            .map(|incident| format!("{}, {}: {}", incident.age, incident.reason, incident.message));
        for (heading, entries) in [
            ("The scheduler says:", Vec::from_iter(self.scheduler.clone())),
            ("What happened to its chips:", history.collect()),
            ("Not checked:", self.not_checked.clone()),
        ] {
            if !entries.is_empty() {
                lines.extend([String::new(), heading.to_owned()]);
                lines.extend(entries.iter().map(|entry| format!("  {entry}")));
            }
        }
        lines.iter().map(|line| printable(line) + "\n").collect()
    }
}
