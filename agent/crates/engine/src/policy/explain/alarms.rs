//! Explains the codes of an A3's switches and of the host's BMC.

use npu_agent_mindcluster::{host_faults, switch_faults};
use npu_agent_model::{Impact, Level, Source, advise_on_alarm};
use npu_hal::FaultCode;

use super::Node;

/// `None` unless the code is one of the BMC's known alarms, or the BMC is raising it.
pub(super) fn host_alarm(code: FaultCode, node: &Node) -> Option<Vec<String>> {
    let code = host_faults::Code(code.0.try_into().ok()?);
    let text = code.to_string();
    let level = listed_level(Source::Host, &text, node);
    let what = match (code.meaning(), code.part()) {
        (Some(meaning), _) => format!(": {meaning}"),
        _ if level.is_none() && places(Source::Host, &text, node).is_empty() => return None,
        (None, Some(part)) => format!(", about this kind of part: {part}"),
        (None, None) => String::new(),
    };
    let title = format!("{code}: an alarm of the host's BMC{what}");
    Some(lines(title, Source::Host, &text, level, node))
}

/// A line for a code that no table has, if the BMC could give it.
pub(super) fn maybe_host_alarm(code: FaultCode) -> Option<String> {
    // Every code of a BMC that the vendor lists is small, apart from its first byte.
    let code = u32::try_from(code.0).ok().filter(|code| code & 0x00FF_F000 == 0)?;
    let part = host_faults::Code(code).part()?;
    Some(format!(
        "From the host's BMC, it would only be shown, and be about this kind of part: {part}."
    ))
}

pub(super) fn switch_fault(code: &str, node: &Node) -> Vec<String> {
    let title = format!("{code}: a fault of an A3's switch: {}", switch_faults::meaning(code));
    let own_level = (code == switch_faults::ALL_UPLINKS).then_some(switch_faults::CUT_OFF_LEVEL);
    let level = listed_level(Source::Switch, code, node).or(own_level);
    lines(title, Source::Switch, code, level, node)
}

fn listed_level(source: Source, code: &str, node: &Node) -> Option<Level> {
    match (node.policy.alarms.levels.get(&source), source) {
        (Some(levels), _) => levels.get(code).copied(),
        (None, Source::Host) => host_faults::default_levels().get(code).copied(),
        (None, Source::Switch) => switch_faults::default_levels().get(code).copied(),
    }
}

fn places<'a>(source: Source, code: &str, node: &Node<'a>) -> Vec<&'a str> {
    let active = node.snapshot.alarms.get(&source).into_iter().flatten().map(|view| &view.alarm);
    active.filter(|alarm| alarm.code == code).map(|alarm| alarm.place.as_str()).collect()
}

fn lines(
    title: String,
    source: Source,
    code: &str,
    level: Option<Level>,
    node: &Node,
) -> Vec<String> {
    let (alarms, name) = (&node.policy.alarms, source.name());
    let listed = level.unwrap_or(Level::NotHandle);
    let (impact, effect) = match listed.impact() {
        _ if alarms.ignored.contains(&source) => {
            (Impact::Report, format!("{name} health is off, so it has no effect"))
        }
        Impact::Report => (Impact::Report, "the node's chips stay in service".to_owned()),
        Impact::Evict if alarms.evicting.contains(&source) => (
            Impact::Evict,
            "the node's chips take no new work, and running work must leave".to_owned(),
        ),
        Impact::Evict => (
            Impact::Withhold,
            format!("the node's chips take no new work; {name}-eviction would make work leave"),
        ),
        Impact::Withhold => (
            Impact::Withhold,
            "the node's chips take no new work, and running work may stay".to_owned(),
        ),
    };
    let mut lines = vec![title, format!("Level {listed}: {effect}.")];
    let places = places(source, code, node);
    if !places.is_empty() {
        lines.push(format!("Now at {}.", places.join(", ")));
    }
    let advice = advise_on_alarm(source, listed, impact, node.situation());
    lines.push(format!("To do: {}.", advice.text));
    lines
}
