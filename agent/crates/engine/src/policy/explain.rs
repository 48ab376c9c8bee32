//! What a fault code means, and what a policy does about it.

mod alarms;
mod query;

use std::time::Duration;

use npu_agent_model::{
    BOOT_FINISHED, Cause, Impact, Level, NETWORK_CODES, Policy, Recovery, Situation, Snapshot,
    advise_on_fault, counts_as_repeat, format_duration,
};
use npu_hal::FaultCode;
pub use query::Query;
use query::Written;

/// The node that a code is explained for.
pub struct Node<'a> {
    pub policy: &'a Policy,
    pub recovery: &'a Recovery,
    pub snapshot: &'a Snapshot,
}

impl<'a> Node<'a> {
    fn situation(&self) -> Situation {
        Situation::in_general(self.policy, self.recovery)
    }

    /// Each chip that has the code now, with the meaning that it shows.
    fn chips_with(&self, code: FaultCode) -> Vec<(&'a str, &'a str)> {
        let mut chips = Vec::new();
        for chip in &self.snapshot.chips {
            for reason in &chip.reasons {
                if let Cause::Fault { code: raised, meaning, .. } = &reason.cause
                    && *raised == code
                {
                    chips.push((chip.device.id.0.as_str(), meaning.as_str()));
                }
            }
        }
        chips
    }

    fn knows_chip_code(&self, code: FaultCode) -> bool {
        self.policy.level(code).is_some()
            || self.policy.meaning(code).is_some()
            || !self.chips_with(code).is_empty()
    }
}

/// The lines that `npu-agent` prints to explain a code.
pub fn explain(query: &Query, node: &Node) -> Vec<String> {
    let text = &query.text;
    let (note, codes) = match query.written {
        Written::Switch(ref code) => return alarms::switch_fault(code, node),
        Written::Hexadecimal(code) => (None, vec![code]),
        Written::Decimal(code) => (Some(format!("{text} is decimal for {code}.")), vec![code]),
        Written::MaybeRounded(code) => {
            let warning = "It may have been rounded, and then the code is another.";
            (Some(format!("{text} is decimal for {code}. {warning}")), vec![code])
        }
        Written::Either { hexadecimal, decimal } => choose_base(text, hexadecimal, decimal, node),
    };
    note.into_iter().chain(codes.into_iter().flat_map(|code| explain_code(code, node))).collect()
}

/// For a text of digits alone: a line that says how it was read, and the codes to explain.
fn choose_base(
    text: &str,
    hexadecimal: FaultCode,
    decimal: FaultCode,
    node: &Node,
) -> (Option<String>, Vec<FaultCode>) {
    let ambiguous = |how: &str| {
        Some(format!("{text} is ambiguous: it is hexadecimal, or decimal for {decimal}. {how}"))
    };
    let known_as_hexadecimal =
        node.knows_chip_code(hexadecimal) || alarms::host_alarm(hexadecimal, node).is_some();
    match (known_as_hexadecimal, node.knows_chip_code(decimal)) {
        (true, false) => (None, vec![hexadecimal]),
        (false, true) => (Some(format!("{text} is decimal for {decimal}.")), vec![decimal]),
        (true, true) => (ambiguous("Both are known."), vec![hexadecimal, decimal]),
        // A driver's code has 32 bits.
        (false, false) if u32::try_from(hexadecimal.0).is_ok() => {
            (ambiguous("Neither is known, and the first is likelier."), vec![hexadecimal])
        }
        (false, false) => {
            (ambiguous("Neither is known, and the second is likelier."), vec![decimal])
        }
    }
}

/// A chip and the host's BMC can use the same code, and then both meanings are explained.
fn explain_code(code: FaultCode, node: &Node) -> Vec<String> {
    let mut lines = explain_chip_fault(code, node);
    match (alarms::host_alarm(code, node), node.knows_chip_code(code)) {
        (Some(host_lines), true) => lines.extend(host_lines),
        (Some(host_lines), false) => return host_lines,
        (None, true) => {}
        (None, false) => lines.extend(alarms::maybe_host_alarm(code)),
    }
    lines
}

fn explain_chip_fault(code: FaultCode, node: &Node) -> Vec<String> {
    let policy = node.policy;
    let (chips, shown): (Vec<_>, Vec<_>) = node.chips_with(code).into_iter().unzip();
    let meaning = policy.best_meaning(code, shown.first().copied().unwrap_or_default());
    let mut lines = vec![format!("{code}: {}", meaning.unwrap_or("no description is known"))];
    if code == BOOT_FINISHED {
        return lines;
    }
    let level = policy.level(code);
    lines.push(match level {
        Some(level) => format!("Level {}.", describe_level(code, level, policy)),
        None => "It is not in the table: SeparateNPU if the driver calls it major or critical, \
                 else NotHandleFault."
            .to_owned(),
    });
    lines.extend(describe_rules(code, policy));
    if !chips.is_empty() {
        lines.push(format!("Now on {}.", chips.join(", ")));
    }
    let advice = match level {
        Some(level) => {
            advise_on_fault(code, level, policy.impact(code, level), node.situation()).text
        }
        None => "see `npu-agent status` on a node that has it, since that depends on its level"
            .to_owned(),
    };
    lines.push(format!("To do: {advice}."));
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
        // With a duration rule, the frequency rule counts only the times that it fires.
        let each = match policy.duration.get(&code) {
            Some(lasting) => format!(", each for over {}", format_duration(lasting.timeout)),
            None => String::new(),
        };
        lines.push(format!("{} times within {window}{each}, it is {effect}; {end}.", rule.times));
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
