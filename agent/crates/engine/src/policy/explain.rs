//! What a fault code means, and what a policy does about it.

use std::time::Duration;

use npu_agent_mindcluster::host_faults;
use npu_agent_model::{
    BOOT_FINISHED, Cause, Impact, Level, NETWORK_CODES, Policy, Snapshot, Source, counts_as_repeat,
    format_duration,
};
use npu_hal::FaultCode;

/// The lines that `npu-agent` prints to explain a code. A chip and the host's BMC can use the same
/// code, and then both meanings are explained.
pub fn explain(code: FaultCode, policy: &Policy, snapshot: &Snapshot) -> Vec<String> {
    match explain_host_alarm(code, policy, snapshot) {
        None => explain_chip_fault(code, policy, snapshot),
        Some(host_lines) if policy.level(code).is_none() => host_lines,
        Some(host_lines) => [explain_chip_fault(code, policy, snapshot), host_lines].concat(),
    }
}

/// `None` unless the code is in the list of the BMC's alarms, or the BMC is raising it.
fn explain_host_alarm(
    code: FaultCode,
    policy: &Policy,
    snapshot: &Snapshot,
) -> Option<Vec<String>> {
    let code = host_faults::Code(code.0.try_into().ok()?).to_string();
    let alarms = &policy.alarms;
    let active = snapshot.alarms.get(&Source::Host).into_iter().flatten().map(|view| &view.alarm);
    let places: Vec<_> =
        active.filter(|alarm| alarm.code == code).map(|alarm| alarm.place.as_str()).collect();
    let listed = match alarms.levels.get(&Source::Host) {
        Some(levels) => levels.get(&code).copied(),
        None => host_faults::default_levels().get(&code).copied(),
    };
    if listed.is_none() && places.is_empty() {
        return None;
    }
    let level = listed.unwrap_or(Level::NotHandle);
    let effect = match level.impact() {
        _ if alarms.ignored.contains(&Source::Host) => "host health is off, so it has no effect",
        Impact::Report => "the node's chips stay in service",
        Impact::Evict if alarms.evicting.contains(&Source::Host) => {
            "the node's chips take no new work, and running work must leave"
        }
        Impact::Evict => "the node's chips take no new work; host-eviction would make work leave",
        Impact::Withhold => "the node's chips take no new work, and running work may stay",
    };
    let mut lines =
        vec![format!("{code}: an alarm of the host's BMC"), format!("Level {level}: {effect}.")];
    if !places.is_empty() {
        lines.push(format!("Now at {}.", places.join(", ")));
    }
    Some(lines)
}

fn explain_chip_fault(code: FaultCode, policy: &Policy, snapshot: &Snapshot) -> Vec<String> {
    let mut faulty_chips = Vec::new();
    let mut meaning = policy.meaning(code);
    for chip in &snapshot.chips {
        for reason in &chip.reasons {
            if let Cause::Fault { code: raised, meaning: reported, .. } = &reason.cause
                && *raised == code
            {
                faulty_chips.push(chip.device.id.0.as_str());
                meaning = meaning.or(Some(reported));
            }
        }
    }
    let mut lines = vec![format!("{code}: {}", meaning.unwrap_or("no description is known"))];
    if code == BOOT_FINISHED {
        return lines;
    }
    lines.push(match policy.level(code) {
        Some(level) => format!("Level {}.", describe_level(code, level, policy)),
        None => "It is not in the table: SeparateNPU if the driver calls it major or critical, \
                 else NotHandleFault."
            .to_owned(),
    });
    lines.extend(describe_rules(code, policy));
    if !faulty_chips.is_empty() {
        lines.push(format!("Now on {}.", faulty_chips.join(", ")));
    }
    lines
}

/// A line for each rule that can raise the code above its own level.
fn describe_rules(code: FaultCode, policy: &Policy) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(rule) = policy.duration.get(&code) {
        let timeout = format_duration(rule.timeout);
        let effect = describe_level(code, rule.level, policy);
        let end = describe_end(Some(rule.recover), "the fault clears");
        lines.push(format!("For over {timeout}, it is {effect}; {end}."));
    }
    if let Some(rule) = policy.frequency.get(&code) {
        let window = format_duration(rule.window);
        let effect = describe_level(code, rule.level, policy);
        let end = describe_end(rule.release, "the fault last clears");
        lines.push(format!("{} times within {window}, it is {effect}; {end}.", rule.times));
    }
    let harmful = policy.level(code).is_none_or(|level| level.impact() > Impact::Report);
    if let Some(rule) = policy.repeat
        && harmful
        && counts_as_repeat(code)
    {
        let window = format_duration(rule.window);
        let end = describe_end(rule.release, "that last happened");
        lines.push(format!(
            "{} times within {window} separate the chip as a repeat offender; {end}.",
            rule.threshold
        ));
    }
    lines
}

/// The level's name, and what happens to a chip that has the code at that level.
fn describe_level(code: FaultCode, level: Level, policy: &Policy) -> String {
    let effect = match policy.impact(code, level) {
        Impact::Report => "the chip stays in service",
        Impact::Withhold => "the chip takes no new work, and running work may stay",
        Impact::Evict => "the chip takes no new work, and running work must leave",
    };
    let further_effect = match level {
        Level::NotHandle => "",
        _ if NETWORK_CODES.contains(&code) => "; its network counts as unhealthy",
        _ if !level.wants_reset() => "",
        _ if policy.hot_reset => "; it is reset once its group is idle",
        _ => "; a reset is the cure, and hot-reset is off",
    };
    format!("{level}: {effect}{further_effect}")
}

/// When a rule's effect ends: `delay` after `event`, or never by itself.
fn describe_end(delay: Option<Duration>, event: &str) -> String {
    match delay {
        Some(delay) => format!("it ends {} after {event}", format_duration(delay)),
        None => "only an operator releases it".to_owned(),
    }
}
