//! What a Node and its device-info ConfigMap say about the node and its chips.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Node, NodeCondition};
use kube::ResourceExt;
use npu_agent_cluster::node_plan::CONDITION;
use npu_agent_mindcluster::device_info::{Data, FaultEntry, Report};
use npu_agent_mindcluster::split;
use npu_agent_model::{Impact, Level, PAUSED_LABEL, Policy};
use npu_hal::FaultCode;

const CODE_DIGITS: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// The chip works, and its network does not.
    Network,
    /// It takes no new work.
    Withheld,
    /// Running work must leave it.
    Faulty,
}

pub struct Trouble {
    pub chip: String,
    pub severity: Severity,
    pub why: String,
}

fn condition<'a>(node: &'a Node, kind: &str) -> Option<&'a NodeCondition> {
    node.status.as_ref()?.conditions.iter().flatten().find(|condition| condition.type_ == kind)
}

pub fn has_agent(node: &Node) -> bool {
    condition(node, CONDITION).is_some()
}

pub fn is_paused(node: &Node) -> bool {
    node.labels().get(PAUSED_LABEL).is_some_and(|value| value.eq_ignore_ascii_case("true"))
        || condition(node, CONDITION).is_some_and(|chips| chips.reason.as_deref() == Some("Paused"))
}

pub fn is_ready(node: &Node) -> bool {
    condition(node, "Ready").is_some_and(|ready| ready.status == "True")
}

/// One of the agent's labels that count chips.
pub fn counted(node: &Node, what: &str) -> Option<u64> {
    node.labels().get(&format!("npu-agent.io/{what}"))?.parse().ok()
}

/// The chip behind the id of a chip (`Ascend910-3`), a share (`Ascend910-3-17`) or a vNPU
/// (`Ascend910-2c-100-3`, perhaps with a group such as `_1`). DRA has them in lower case.
pub fn chip_of(id: &str) -> String {
    let id = id.replacen("ascend310p", "Ascend310P", 1).replacen("ascend", "Ascend", 1);
    let is_number = |part: &str| part.parse::<u32>().is_ok();
    match id.split('-').collect::<Vec<_>>()[..] {
        [kind, chip, share] if is_number(chip) && is_number(share) => format!("{kind}-{chip}"),
        [kind, _template, .., vnpu, chip] if is_number(vnpu) => {
            format!("{kind}-{}", chip.split('_').next().unwrap_or(chip))
        }
        _ => id,
    }
}

/// Splits one of the agent's messages, such as `Ascend910-3: fault ...`, into the chip and the rest.
pub fn split_summary(summary: &str) -> Option<(&str, &str)> {
    summary.split_once(": ").filter(|(chip, _)| chip.contains('-') && !chip.contains(' '))
}

/// Adds the meaning of each fault code in the text, unless the text has it already.
pub fn with_meanings(text: &str) -> String {
    let policy = Policy::default();
    let mut explained = text.to_owned();
    for word in text.split([' ', ',', ':']).filter(|word| word.len() >= CODE_DIGITS) {
        let meaning = word.parse::<FaultCode>().ok().and_then(|code| policy.meaning(code));
        if let Some(meaning) = meaning.filter(|meaning| !explained.contains(meaning)) {
            explained += &format!(" [{word} means: {meaning}]");
        }
    }
    explained
}

/// The node's chips that are not fully healthy. The condition has the reasons, and the ConfigMap
/// says exactly which chips work must leave. A node with the vendor's plugin has only the latter.
pub fn troubles(node: Option<&Node>, device_info: Option<&Data>) -> Vec<Trouble> {
    let mut troubles = node.map(in_condition).unwrap_or_default();
    let Some(report) = device_info.and_then(Report::read) else { return troubles };
    for trouble in &mut troubles {
        trouble.severity = Severity::Withheld;
    }
    let lists = &report.device_info.device_list;
    let lists_of =
        |suffix| lists.iter().filter(move |(key, _)| key.ends_with(suffix)).map(|(_, list)| list);
    let entries = |list: &String| serde_json::from_str::<Vec<FaultEntry>>(list).unwrap_or_default();
    let faults: Vec<_> = lists_of("-Fault").flat_map(entries).collect();
    for (suffix, severity) in [
        ("-Unhealthy", Severity::Faulty),
        ("-Recovering", Severity::Withheld),
        ("-NetworkUnhealthy", Severity::Network),
    ] {
        for chip in lists_of(suffix).flat_map(|list| split(list)).map(chip_of) {
            match troubles.iter_mut().find(|trouble| trouble.chip == chip) {
                Some(trouble) => trouble.severity = severity.max(trouble.severity),
                None => troubles.push(Trouble { why: codes_of(&chip, &faults), chip, severity }),
            }
        }
    }
    troubles
}

fn codes_of(chip: &str, faults: &[FaultEntry]) -> String {
    let own = faults.iter().filter(|fault| chip_of(&fault.npu_name) == chip);
    // Each share of a chip has an entry of its own.
    let each: BTreeSet<_> =
        own.map(|fault| format!("fault {} ({})", fault.fault_code, fault.fault_level)).collect();
    if each.is_empty() {
        "no reason is given".to_owned()
    } else {
        with_meanings(&Vec::from_iter(each).join(", "))
    }
}

fn in_condition(node: &Node) -> Vec<Trouble> {
    let unfit = condition(node, CONDITION).filter(|chips| chips.status == "False");
    let message = unfit.and_then(|chips| chips.message.as_deref()).unwrap_or_default();
    let mut troubles: Vec<Trouble> = Vec::new();
    for part in message.split("; ") {
        match (split_summary(part), troubles.last_mut()) {
            (Some((chip, why)), _) => {
                troubles.push(Trouble {
                    chip: chip.to_owned(),
                    severity: severity_of(why),
                    why: why.to_owned(),
                });
            }
            // A reason can itself contain the separator.
            (None, Some(last)) => last.why += &format!("; {part}"),
            (None, None) => {}
        }
    }
    for trouble in &mut troubles {
        trouble.why = with_meanings(&trouble.why);
    }
    troubles
}

/// Judges by the kind and level, in a reason such as `fault 80E18402 (SeparateNPU): ...`.
fn severity_of(why: &str) -> Severity {
    let head = why.split(':').next().unwrap_or_default();
    let has_level = |level: &Level| head.ends_with(&format!("({level})"));
    let evicts = Level::ALL.iter().any(|level| has_level(level) && level.impact() == Impact::Evict);
    // A separation that an operator wrote has no fault behind it, and only withholds.
    let is_from_driver = ["fault ", "escalation "].iter().any(|kind| head.starts_with(kind));
    if head == "lost" || (evicts && is_from_driver) { Severity::Faulty } else { Severity::Withheld }
}
