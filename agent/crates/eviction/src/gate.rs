//! The condition of each pod that declares the readiness gate. What is not known changes nothing.

use std::collections::BTreeMap;

use npu_agent_model::{
    GateCondition, Moment, Pod, ReportedHealth, Snapshot, Timing, WantedCondition, WantedConditions,
};
use npu_hal::DeviceId;

use crate::faults::{FaultyChips, Urgency, is_driver_open};
use crate::pods::KnownPods;

/// An agent that has lost its state needs two polls to grade an unknown code. So a chip must have
/// answered for this many before it can turn a condition from False to True.
const POLLS_TO_TRUST: u32 = 2;

#[derive(Default)]
pub struct Gate {
    /// Since when each chip has answered without a break.
    answering: BTreeMap<DeviceId, Moment>,
}

impl Gate {
    pub fn advance(
        &mut self,
        pods: &KnownPods,
        faulty: &FaultyChips,
        snapshot: &Snapshot,
        timing: &Timing,
        now: Moment,
    ) -> WantedConditions {
        let earlier = std::mem::take(&mut self.answering);
        let mut gated = pods.live().filter(|pod| pod.readiness_gate.is_some()).peekable();
        if gated.peek().is_none() {
            return WantedConditions::new();
        }
        for chip in snapshot.chips.iter().filter(|_| snapshot.pause.is_none()) {
            if chip.reported != ReportedHealth::Unknown && is_driver_open(snapshot, chip) {
                let id = &chip.device.id;
                self.answering.insert(id.clone(), earlier.get(id).copied().unwrap_or(now));
            }
        }
        let trusted_from = now - timing.poll_interval * POLLS_TO_TRUST;
        let mut wanted = WantedConditions::new();
        for pod in gated {
            let fault = self.fault_of(pod, pods, faulty);
            if fault.is_some() || self.is_healthy(pod, pods, faulty, snapshot, trusted_from) {
                wanted.insert(pod.uid.clone(), WantedCondition { pod: pod.name.clone(), fault });
            }
        }
        wanted
    }

    /// Why work must leave one of the pod's chips, if that is certain.
    fn fault_of(&self, pod: &Pod, pods: &KnownPods, faulty: &FaultyChips) -> Option<String> {
        let known = pods.chips_of(pod).filter(|known| known.current)?;
        known.chips.iter().find_map(|id| {
            let fault = faulty.get(id)?;
            // A lost chip does not answer, and the driver confirms that it is lost.
            let is_confirmed = !matches!(fault.urgency, Urgency::Held(_));
            (is_confirmed || self.answering.contains_key(id))
                .then(|| format!("{id} is faulty ({}: {})", fault.code, fault.meaning))
        })
    }

    fn is_healthy(
        &self,
        pod: &Pod,
        pods: &KnownPods,
        faulty: &FaultyChips,
        snapshot: &Snapshot,
        trusted_from: Moment,
    ) -> bool {
        if pod.requests.is_empty() && !pod.has_claims {
            return true;
        }
        let was_false = pod.readiness_gate == Some(GateCondition::False);
        let Some(known) = pods.chips_of(pod).filter(|known| known.current) else {
            // Kubelet is not asked on a host that has no chips.
            return snapshot.idle() && snapshot.chips.is_empty() && !was_false;
        };
        if known.chips.is_empty() {
            // A pod whose condition is False has had a chip, whatever the listing says.
            return !was_false && asks_for_no_chips(pod, snapshot);
        }
        known.chips.iter().all(|id| {
            let since = self.answering.get(id);
            since.is_some_and(|since| !was_false || *since <= trusted_from)
                && !faulty.contains_key(id)
        })
    }
}

/// Chips that only an init container asks for do not count, since kubelet never lists them.
fn asks_for_no_chips(pod: &Pod, snapshot: &Snapshot) -> bool {
    let mut listed = pod.requests.iter().filter(|request| request.listed);
    !snapshot.chips.is_empty() && !listed.any(|request| snapshot.is_ours(&request.resource))
}
