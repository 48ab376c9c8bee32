//! The contents of the Events that announce a chip's new verdict, another chip in a slot, a pause,
//! a failed acceptance test, a reason that only reports, or what has come of a pod's eviction.

use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::api::core::v1::Event;
use npu_agent_engine::clock::rfc3339;
use npu_agent_model::{
    CardChange, Cause, ChipView, Eviction, Hold, Owner, PodName, Pods, Reason, TestResult,
    Timestamp, Verdict, abridged, pods, printable,
};
use npu_hal::DeviceId;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::condition::chip_summary;

/// `NPUFaulty` on a pod ends with this. `why` reads these messages.
pub const KUBELET_WILL_NOT_EVICT: &str = ". Kubelet will not evict this pod";
/// With `evict-pods`, this follows it.
pub const AGENT_WILL_EVICT: &str = "; npu-agent will, unless a later Event says why not";
/// In `NPUEvictionHeld`, this stands before the hold's name and `): `.
pub const NOT_EVICTED: &str = ". This pod is not evicted (";
/// Only this many of a shared chip's pods are told that it has degraded.
const MAX_PODS_PER_REPORT: usize = 4;

/// One Event that is still to be created. The file of waiting Events stores these fields.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PendingEvent {
    reason: EventReason,
    pub chip: DeviceId,
    message: String,
    unix_ms: u64,
    /// The pod that it is about, or `None` for the node.
    pod: Option<EventPod>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct EventPod {
    namespace: String,
    name: String,
    /// `None` if the node's pods had not been listed when it happened.
    uid: Option<String>,
}

/// Alerts match on the names. The numbers go into the hash of an Event's name, which prevents
/// duplicates after an upgrade. Change neither.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum EventReason {
    #[serde(rename = "NPUFit")]
    Fit = 0,
    #[serde(rename = "NPUNetworkUnhealthy")]
    NetworkUnhealthy = 1,
    #[serde(rename = "NPUWithheld")]
    Withheld = 2,
    #[serde(rename = "NPUFaulty")]
    Faulty = 3,
    #[serde(rename = "NPUNew")]
    New = 4,
    #[serde(rename = "NPUMoved")]
    Moved = 5,
    #[serde(rename = "NPUPaused")]
    Paused = 6,
    #[serde(rename = "NPUResumed")]
    Resumed = 7,
    #[serde(rename = "NPUEvicted")]
    Evicted = 8,
    #[serde(rename = "NPUWouldEvict")]
    WouldEvict = 9,
    #[serde(rename = "NPUEvictionHeld")]
    EvictionHeld = 10,
    #[serde(rename = "NPUTestFailed")]
    TestFailed = 11,
    #[serde(rename = "NPUReported")]
    Reported = 12,
}

impl From<Verdict> for EventReason {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Fit => Self::Fit,
            Verdict::NetworkUnhealthy => Self::NetworkUnhealthy,
            Verdict::Withheld => Self::Withheld,
            Verdict::Faulty => Self::Faulty,
        }
    }
}

fn uid_of(pod: &PodName, known_pods: Option<&Pods>) -> Option<String> {
    Some(known_pods?.get(pod)?.uid.clone())
}

impl PendingEvent {
    /// One Event for each pod that has a part of the chip, and then one for the node.
    pub fn all_for(chip: &ChipView, known_pods: Option<&Pods>, now: Timestamp) -> Vec<Self> {
        let verdict = chip.verdict();
        // With the time at which the reason began, a restarted agent makes the same Event again.
        let unix_ms = match chip.reasons.first() {
            Some(reason) if verdict != Verdict::Fit => reason.since.unix_ms,
            _ => now.unix_ms,
        };
        let id = chip.device.id.clone();
        let message = chip_summary(chip).unwrap_or_else(|| format!("{id} is fit again"));
        let of_node = Self { reason: verdict.into(), chip: id, message, unix_ms, pod: None };
        let mut events = Vec::new();
        for pod in pods(&chip.holders) {
            let message = format!("{}{}", of_node.message, describe_holdings(chip, &pod));
            let uid = uid_of(&pod, known_pods);
            let pod = EventPod { namespace: pod.namespace, name: pod.name, uid };
            events.push(Self { message, pod: Some(pod), ..of_node.clone() });
        }
        events.push(of_node);
        events
    }

    /// For a reason that changes no verdict. Degradation can slow a job, so its pods are told too.
    pub fn for_report(
        chip: &DeviceId,
        reason: &Reason,
        pods: &[PodName],
        known_pods: Option<&Pods>,
    ) -> Vec<Self> {
        let cause = &reason.cause;
        let code = cause.coded().map(|(code, level)| format!(" {code} ({level})"));
        let (kind, code, text) = (cause.kind(), code.unwrap_or_default(), cause.detailed());
        let of_node = Self {
            reason: EventReason::Reported,
            chip: chip.clone(),
            message: printable(&format!("{chip}: {kind}{code}: {}", abridged(&text))),
            unix_ms: reason.since.unix_ms,
            pod: None,
        };
        let mut events = vec![of_node.clone()];
        if matches!(cause, Cause::Degraded { .. }) {
            for pod in pods.iter().take(MAX_PODS_PER_REPORT) {
                let uid = uid_of(pod, known_pods);
                let PodName { namespace, name } = pod.clone();
                events
                    .push(Self { pod: Some(EventPod { namespace, name, uid }), ..of_node.clone() });
            }
        }
        events
    }

    pub fn for_card(change: &CardChange, now: Timestamp) -> Self {
        Self {
            reason: if change.from.is_some() { EventReason::Moved } else { EventReason::New },
            chip: change.slot.clone(),
            message: printable(&change.to_string()).to_string(),
            unix_ms: now.unix_ms,
            pod: None,
        }
    }

    pub fn for_pause(paused: bool, now: Timestamp) -> Self {
        let (reason, message) = if paused {
            (EventReason::Paused, "all chips are withheld for maintenance")
        } else {
            (EventReason::Resumed, "the pause is over, and chips are offered as they answer")
        };
        let message = message.to_owned();
        Self { reason, chip: DeviceId::default(), message, unix_ms: now.unix_ms, pod: None }
    }

    /// The program's output is left out, since far more users can read Events than `status`.
    pub fn for_failed_test(chip: &DeviceId, result: &TestResult) -> Self {
        Self {
            reason: EventReason::TestFailed,
            chip: chip.clone(),
            message: format!(
                "{chip} failed its acceptance test, and stays withheld. `npu-agent status` has the output"
            ),
            unix_ms: result.ended.unix_ms,
            pod: None,
        }
    }

    pub fn for_eviction(eviction: &Eviction, now: Timestamp) -> Self {
        Self::about_eviction(
            EventReason::Evicted,
            eviction,
            ". npu-agent has evicted this pod",
            now,
        )
    }

    pub fn for_dry_run(eviction: &Eviction, now: Timestamp) -> Self {
        let outcome = ". npu-agent would evict this pod, but evict-pods is dry-run";
        Self::about_eviction(EventReason::WouldEvict, eviction, outcome, now)
    }

    pub fn for_hold(eviction: &Eviction, hold: &Hold, now: Timestamp) -> Self {
        let outcome = format!("{NOT_EVICTED}{}): {}", hold.name(), abridged(&hold.to_string()));
        Self::about_eviction(EventReason::EvictionHeld, eviction, &outcome, now)
    }

    /// It carries the pod's UID, so it can still be created once the pod has gone.
    fn about_eviction(
        reason: EventReason,
        eviction: &Eviction,
        outcome: &str,
        now: Timestamp,
    ) -> Self {
        let PodName { namespace, name } = eviction.pod.clone();
        Self {
            reason,
            chip: eviction.chip.clone(),
            message: printable(&format!("{}{outcome}", abridged(&eviction.to_string()))),
            unix_ms: now.unix_ms,
            pod: Some(EventPod { namespace, name, uid: Some(eviction.uid.clone()) }),
        }
    }

    /// The verdict that it announces, if any.
    pub fn verdict(&self) -> Option<Verdict> {
        [Verdict::Fit, Verdict::NetworkUnhealthy, Verdict::Withheld, Verdict::Faulty]
            .into_iter()
            .find(|verdict| self.reason == EventReason::from(*verdict))
    }

    pub fn is_about_a_pod(&self) -> bool {
        self.pod.is_some()
    }

    pub fn is_report(&self) -> bool {
        self.reason == EventReason::Reported
    }

    pub fn is_about_an_eviction(&self) -> bool {
        use EventReason::{Evicted, EvictionHeld, WouldEvict};
        matches!(self.reason, Evicted | WouldEvict | EvictionHeld)
    }

    pub fn namespace(&self) -> &str {
        self.pod.as_ref().map_or("default", |pod| &pod.namespace)
    }

    /// A hash of the contents, so that the API server refuses the same Event a second time.
    fn name(&self, node_name: &str) -> String {
        let pod = self.pod.as_ref().map(|pod| (&pod.namespace, &pod.name));
        let mut hasher = DefaultHasher::new();
        (node_name, self.reason as isize, &self.message, self.unix_ms, pod).hash(&mut hasher);
        format!("npu-agent.{:016x}", hasher.finish())
    }

    /// `known_pods` supplies the UID of the pod that the Event is about, if it has none yet.
    pub fn to_object(
        &self,
        node_name: &str,
        known_pods: Option<&Pods>,
        evicts_pods: bool,
    ) -> serde_json::Result<Event> {
        let involved_object = match self.pod.clone() {
            // Kubelet gives its own node Events the name as UID, and kubectl looks for that.
            None => json!({"kind": "Node", "name": node_name, "uid": node_name}),
            Some(EventPod { namespace, name, uid }) => {
                let pod = PodName { namespace, name };
                json!({
                    "apiVersion": "v1",
                    "kind": "Pod",
                    "namespace": pod.namespace,
                    "name": pod.name,
                    "uid": uid.or_else(|| uid_of(&pod, known_pods)),
                })
            }
        };
        let mut message = self.message.clone();
        if self.is_about_a_pod() && self.reason == EventReason::Faulty {
            message.push_str(KUBELET_WILL_NOT_EVICT);
            if evicts_pods {
                message.push_str(AGENT_WILL_EVICT);
            }
        }
        let is_normal = !self.is_about_an_eviction()
            && !matches!(self.reason, EventReason::TestFailed | EventReason::Reported)
            && self.verdict().is_none_or(|verdict| verdict == Verdict::Fit);
        let time = rfc3339(Timestamp { unix_ms: self.unix_ms, ..Timestamp::default() });
        serde_json::from_value(json!({
            "metadata": {"name": self.name(node_name)},
            "involvedObject": involved_object,
            "type": if is_normal { "Normal" } else { "Warning" },
            "reason": self.reason,
            "message": message,
            "source": {"component": "npu-agent", "host": node_name},
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        }))
    }
}

/// Names the vNPUs and claims through which a pod has the chip. Empty if none are known.
fn describe_holdings(chip: &ChipView, pod: &PodName) -> String {
    let vnpus: Vec<_> = chip.partitions_of(pod).map(|vnpu| &vnpu.partition).collect();
    let pod_has_vnpu = |number| vnpus.iter().any(|vnpu| vnpu.number == number);
    let mut holdings: Vec<_> = vnpus.iter().map(|vnpu| format!("vNPU {}", vnpu.id)).collect();
    for lease in &chip.leases {
        // An item without a vNPU number concerns every pod on the chip.
        let concerns_pod =
            lease.items_on(&chip.device.id).any(|item| item.number.is_none_or(pod_has_vnpu));
        if matches!(lease.owner, Owner::Claim { .. }) && concerns_pod {
            holdings.push(lease.owner.to_string());
        }
    }
    if holdings.is_empty() {
        return String::new();
    }
    format!(" (this pod has {})", holdings.join(", "))
}
