//! Whether the agent has evicted a pod, is about to, or holds back, and whether it keeps the pod's
//! readiness gate. Evictions are known only from the pod's Events.

use k8s_openapi::api::core::v1::Event;
use npu_agent_cluster::{AGENT_WILL_EVICT, NOT_EVICTED};
use npu_agent_model::{CHIPS_HEALTHY, EVICT_ANNOTATION};

use super::facts::{Facts, Subject};
use super::report::{Cause, Finding, ask_for, shortened};

const EVICTED: &str = "NPUEvicted";
const HELD: &str = "NPUEvictionHeld";
pub const REASONS: [&str; 3] = [EVICTED, HELD, "NPUWouldEvict"];

pub const LEAVING: &str = "Nothing. The pod is leaving the chip.";
pub const MOVE_BY_HAND: &str =
    "Save what you can, then delete the pod and create it again, to get other chips.";

fn is(event: &Event, reason: &str) -> bool {
    event.reason.as_deref() == Some(reason)
}

fn message(event: &Event) -> &str {
    event.message.as_deref().unwrap_or_default()
}

/// The pod's latest Event with this reason, unless its chip has been fit since.
fn in_force<'a>(facts: &'a Facts, reason: &str) -> Option<&'a Event> {
    let position = facts.events.iter().rposition(|event| is(event, reason))?;
    let chip_of = |event: &'a Event| message(event).split([' ', ':']).next();
    let (event, later) = facts.events[position..].split_first()?;
    let ends_it = |later: &'a Event| is(later, "NPUFit") && chip_of(later) == chip_of(event);
    (!later.iter().any(ends_it)).then_some(event)
}

/// Several deleted pods may have had the name, and only the last one counts.
pub fn evicted(facts: &Facts) -> Option<Finding> {
    let last_uid = &facts.events.last()?.involved_object.uid;
    let mut own = facts.events.iter().filter(|event| event.involved_object.uid == *last_uid);
    let event = own.rfind(|event| is(event, EVICTED))?;
    let next = "Its controller, if it has one, replaces it on other chips. A Job counts the eviction as a failure unless its podFailurePolicy ignores DisruptionTarget.";
    Some(Finding::new(Cause::Evicted, format!("{}.", shortened(message(event))), next))
}

/// What holds back the eviction of a pod that still runs.
pub fn held(facts: &Facts, pod: &Subject, node: &str) -> Option<Finding> {
    let event = in_force(facts, HELD).filter(|_| !pod.deleting && !pod.has_ended())?;
    let (_, hold) = message(event).split_once(NOT_EVICTED)?;
    let (name, why) = hold.split_once("): ")?;
    let next = match name {
        "budget" => "The agent keeps trying, and never overrides a budget. Loosen the budget, or give it `unhealthyPodEvictionPolicy: AlwaysAllow` if the pod is not Ready. No pod may be in two budgets.".to_owned(),
        "no-controller" => format!("{MOVE_BY_HAND} The annotation `{EVICT_ANNOTATION}: \"true\"` lets the agent evict it, but nothing would replace it."),
        "opted-out" | "unclear-annotation" => format!("Remove the annotation {EVICT_ANNOTATION}, or move the pod yourself."),
        "named-claim" => "Delete every pod that uses the claim, so that it is allocated again. Pods that use a ResourceClaimTemplate are evicted.".to_owned(),
        "volcano" => "Volcano moves the job if it has the label `fault-scheduling`. If it has none, give its pods `fault-scheduling: \"off\"`, and the agent evicts them.".to_owned(),
        "static" | "daemon-set" | "critical" => "The agent never evicts such a pod. Delete it to get other chips.".to_owned(),
        "cleared" => "The pod may run on. Check that it still makes progress.".to_owned(),
        _ => format!("The agent evicts it once that is over. {} for the present state.", ask_for("status", node)),
    };
    let message = format!("The agent has not evicted it: {}.", shortened(why));
    Some(Finding::new(Cause::EvictionHeld, message, next).on([node]))
}

/// What to do about a pod on a faulty chip, where the agent evicts pods.
pub fn advice(facts: &Facts, pod: &Subject) -> Option<String> {
    if evicted(facts).is_some() {
        return Some(LEAVING.to_owned());
    }
    let announced = in_force(facts, "NPUFaulty")?;
    let is_coming = message(announced).ends_with(AGENT_WILL_EVICT) && !pod.deleting;
    (is_coming && in_force(facts, HELD).is_none()).then(|| {
        "Save what you can. The agent evicts the pod once the fault has lasted for `evict-delay`, by default 10 s.".to_owned()
    })
}

/// A running pod whose gate has no condition can never be Ready.
pub fn unset_gate(pod: &Subject, node: &str) -> Option<Finding> {
    let mut gates = pod.spec.readiness_gates.iter().flatten();
    gates.find(|gate| gate.condition_type == CHIPS_HEALTHY)?;
    let is_set = pod.status.conditions.iter().flatten().any(|set| set.type_ == CHIPS_HEALTHY);
    if is_set || pod.deleting || pod.phase() != "Running" {
        return None;
    }
    let message = format!(
        "It is not Ready, because the agent has not set its readiness gate {CHIPS_HEALTHY}."
    );
    let next =
        format!("{}. The agent needs the chart's value `readinessGate`.", ask_for("status", node));
    Some(Finding::new(Cause::GateUnset, message, next).on([node]))
}
