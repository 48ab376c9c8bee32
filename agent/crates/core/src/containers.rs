//! Gives `container-recovery` what the other parts know.

use npu_agent_model::{Activity, Mode, Timestamp};
use npu_agent_remediation::{HostFacts, NodeFacts};

use crate::parts::Parts;
use crate::publish::chip_view;

pub fn advance(parts: &mut Parts, facts: &NodeFacts, now: Timestamp) {
    if !parts.containers.has_work(facts) {
        return;
    }
    let alarms = parts.health.alarm_views();
    let reasons = |chip| chip_view(parts, chip, facts, &alarms, now.at).reasons;
    let host = HostFacts {
        node: facts,
        emptied: &without_processes(parts, now),
        reasons: facts.chips.iter().map(|(id, chip)| (id.clone(), reasons(chip))).collect(),
        kubelet: kubelet(parts),
        hot_reset: parts.policy.hot_reset,
    };
    parts.containers.advance(&mut parts.remediation, &host, now);
}

/// The evidence that the host may have a kubelet.
pub fn kubelet(parts: &Parts) -> Option<String> {
    if parts.allocations.mode() != Mode::Observed {
        return Some("kubelet is on in the settings".to_owned());
    }
    // Without a kubelet the list of pods is always known, and empty.
    parts.allocations.no_attribution().cloned()
}

fn without_processes(parts: &Parts, now: Timestamp) -> NodeFacts {
    let mut facts = parts.facts(now);
    for (id, chip) in &mut facts.chips {
        let Some(users) = parts.allocations.users(id) else { continue };
        let has_other_users = users.leases().next().is_some()
            || !users.vnpus().is_empty()
            || !users.containers().is_empty();
        let is_busy = matches!(chip.activity, Activity::Busy(_));
        if is_busy && !has_other_users && parts.containers.has_processes(id) {
            chip.activity = parts.acceptance.activity(id);
        }
    }
    facts
}
