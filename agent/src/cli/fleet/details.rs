//! What is wrong with one node, in the lines below the table.

use std::collections::BTreeSet;
use std::time::Duration;

use npu_agent_cluster::fleet::{AgentState, Member, NodeState, Reason};
use npu_agent_model::{format_duration, printable};

const WIDTH: usize = 100;

/// `now` is in Unix seconds.
pub fn lines(member: &Member, now: u64) -> Vec<String> {
    let mut about_node = Vec::new();
    match (member.not_ready_since, &member.agent.why) {
        (Some(since), _) => {
            about_node.push(format!("The node has not been ready for {}", age(since, now)));
        }
        (None, Some(why)) => about_node.push(format!("{}: {why}", member.agent.state)),
        (None, None) => {}
    }
    if member.state == NodeState::Cordoned {
        about_node.push("The node is cordoned, and takes no new pods".to_owned());
    }
    about_node.extend(member.notes.iter().cloned());
    let about_chips = about_chips(member, now);
    if about_node.is_empty() && about_chips.is_empty() {
        about_node.push(match member.unfit() {
            0 => "No chip is reported".to_owned(),
            unfit => format!("Chips that are not offered, with no published reason: {unfit}"),
        });
    }

    let mut lines = vec![format!("{}:", printable(&member.node))];
    lines.extend(about_node.iter().flat_map(|text| wrap("  ", text)));
    if !member.current && !about_chips.is_empty() {
        lines.push("  Last reported, and perhaps no longer so:".to_owned());
    }
    let indent = if member.current { "  " } else { "    " };
    lines.extend(about_chips.iter().flat_map(|text| wrap(indent, text)));
    lines
}

fn about_chips(member: &Member, now: u64) -> Vec<String> {
    // A pause is a reason of every chip, and the agent's state has already explained it.
    let is_pause = |reason: &Reason| reason.kind == "paused";
    let shown = member.reasons.iter().filter(|reason| !is_pause(reason));
    let mut texts: Vec<_> = shown.map(|reason| describe(member, reason, now)).collect();

    let has_reason =
        |chip: &String| member.reasons.iter().any(|reason| reason.chips.contains(chip));
    let unexplained = |chips: &[String]| -> Vec<String> {
        chips.iter().filter(|chip| !has_reason(chip)).cloned().collect()
    };
    let is_paused = member.agent.state == AgentState::Paused;
    for (what, chips) in [
        ("Faulty", unexplained(&member.faulty)),
        ("Withheld", if is_paused { Vec::new() } else { unexplained(&member.held) }),
        ("Separated", member.separated.clone()),
        ("Network unhealthy", member.network_unhealthy.clone()),
        ("Waiting for a reset", member.awaiting_reset.clone()),
    ] {
        if !chips.is_empty() {
            texts.push(format!("{what}: {}", chip_list(&chips)));
        }
    }
    texts
}

fn describe(member: &Member, reason: &Reason, now: u64) -> String {
    let mut text = format!("{}: {}", chip_list(&reason.chips), reason.kind);
    if let (Some(code), Some(level)) = (&reason.code, &reason.level) {
        text += &format!(" {code} ({level})");
    }
    if let Some(since) = reason.since {
        text += &format!(" for {}", age(since, now));
    }
    text += &format!(": {}", reason.meaning);
    let pods = reason.chips.iter().filter_map(|chip| member.pods.get(chip)).flatten();
    let pods = Vec::from_iter(pods.map(String::as_str).collect::<BTreeSet<_>>());
    if !pods.is_empty() {
        text += &format!("; used by {}", pods.join(", "));
    }
    text
}

fn age(since: u64, now: u64) -> String {
    format_duration(Duration::from_secs(now.saturating_sub(since)))
}

/// Such as `Ascend910-2,5`. An id that differs from the one before in more than its number is
/// given in full.
fn chip_list(chips: &[String]) -> String {
    let mut text = String::new();
    let mut last_prefix = None;
    for chip in chips {
        let (prefix, number) = chip.rsplit_once('-').unwrap_or(("", chip));
        text += &match last_prefix.replace(prefix) {
            Some(last) if last == prefix => format!(",{number}"),
            Some(_) => format!(", {chip}"),
            None => chip.clone(),
        };
    }
    text
}

/// Breaks untrusted text between words. Lines after the first are indented further.
pub fn wrap(indent: &str, text: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in printable(text).split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.chars().count() + 1 + word.chars().count() <= WIDTH => {
                line.push(' ');
                line.push_str(word);
            }
            Some(_) => lines.push(format!("{indent}    {word}")),
            None => lines.push(format!("{indent}{word}")),
        }
    }
    lines
}
