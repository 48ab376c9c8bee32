//! What a fault code means, and what a policy does about it.

use npu_hal::FaultCode;

use npu_agent_model::{BOOT_FINISHED, NETWORK_CODES, counts_as_repeat};
use npu_agent_model::{Cause, Impact, Level, Policy, Snapshot, Source, format_duration};
use npu_agent_mindcluster::host_faults;

fn effect(code: FaultCode, level: Level, policy: &Policy) -> String {
    let chip = match policy.impact(code, level) {
        Impact::Report => "the chip stays in service",
        Impact::Withhold => "the chip takes no new work, and running work may stay",
        Impact::Evict => "the chip takes no new work, and running work must leave",
    };
    let more = match level {
        Level::NotHandle => "",
        _ if NETWORK_CODES.contains(&code) => "; its network counts as unhealthy",
        _ if !level.wants_reset() => "",
        _ if policy.hot_reset => "; it is reset once its group is idle",
        _ => "; a reset is the cure, and hot-reset is off",
    };
    format!("{level}: {chip}{more}")
}

/// Absent unless the code is one of the BMC's.
fn host_alarm(code: FaultCode, policy: &Policy, snapshot: &Snapshot) -> Option<Vec<String>> {
    let code = host_faults::Code(code.0.try_into().ok()?).to_string();
    let alarms = &policy.alarms;
    let levels = alarms.levels.get(&Source::Host).cloned();
    let active = snapshot.alarms.get(&Source::Host).into_iter().flatten();
    let places: Vec<_> =
        active.filter(|it| it.alarm.code == code).map(|it| it.alarm.place.as_str()).collect();
    let listed = levels.unwrap_or_else(host_faults::default_levels).get(&code).copied();
    let level = listed.or((!places.is_empty()).then_some(Level::NotHandle))?;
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
    lines.extend((!places.is_empty()).then(|| format!("Now at {}.", places.join(", "))));
    Some(lines)
}

pub fn explain(code: FaultCode, policy: &Policy, snapshot: &Snapshot) -> Vec<String> {
    match host_alarm(code, policy, snapshot) {
        Some(lines) if policy.level(code).is_none() => lines,
        lines => [chip_fault(code, policy, snapshot), lines.unwrap_or_default()].concat(),
    }
}

fn chip_fault(code: FaultCode, policy: &Policy, snapshot: &Snapshot) -> Vec<String> {
    let active = snapshot
        .chips
        .iter()
        .flat_map(|chip| chip.reasons.iter().map(move |reason| (chip, &reason.cause)));
    let active: Vec<_> = active
        .filter_map(|(chip, cause)| match cause {
            Cause::Fault { code: seen, meaning, .. } if *seen == code => {
                Some((chip.device.id.0.as_str(), meaning.as_str()))
            }
            _ => None,
        })
        .collect();
    let meaning = policy.meaning(code).or(active.first().map(|(_, text)| *text));
    let mut lines = vec![format!("{code}: {}", meaning.unwrap_or("no description is known"))];
    if code == BOOT_FINISHED {
        return lines;
    }
    let level = policy.level(code);
    lines.push(match level {
        Some(level) => format!("Level {}.", effect(code, level, policy)),
        None => "It is not in the table: SeparateNPU if the driver calls it major or critical, else NotHandleFault.".to_owned(),
    });
    let ending = |after: Option<_>, from| {
        after.map_or("only an operator releases it".to_owned(), |it| {
            format!("it ends {} after {from}", format_duration(it))
        })
    };
    if let Some(rule) = policy.duration.get(&code) {
        let (effect, end) =
            (effect(code, rule.level, policy), ending(Some(rule.recover), "the fault clears"));
        lines.push(format!("For over {}, it is {effect}; {end}.", format_duration(rule.timeout)));
    }
    if let Some(rule) = policy.frequency.get(&code) {
        let (effect, end) =
            (effect(code, rule.level, policy), ending(rule.release, "the fault last clears"));
        lines.push(format!(
            "{} times within {}, it is {effect}; {end}.",
            rule.times,
            format_duration(rule.window)
        ));
    }
    let harmful = level.is_none_or(|level| level.impact() > Impact::Report);
    if let Some(rule) = policy.repeat.filter(|_| harmful && counts_as_repeat(code)) {
        let end = ending(rule.release, "that last happened");
        lines.push(format!(
            "{} times within {} separate the chip as a repeat offender; {end}.",
            rule.threshold,
            format_duration(rule.window)
        ));
    }
    if !active.is_empty() {
        lines.push(format!(
            "Now on {}.",
            active.iter().map(|(chip, _)| *chip).collect::<Vec<_>>().join(", ")
        ));
    }
    lines
}
