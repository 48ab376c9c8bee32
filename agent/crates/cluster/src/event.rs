//! The contents of the Events that announce a chip's new verdict.

use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::api::core::v1::Event;
use npu_agent_engine::clock::rfc3339;
use npu_agent_model::{ChipView, Owner, PodName, Pods, Timestamp, Verdict, pods};
use serde_json::json;

use crate::condition::chip_summary;

/// One Event that is still to be created.
pub struct PendingEvent {
    verdict: Verdict,
    message: String,
    unix_ms: u64,
    /// The pod that it is about, or `None` for the node.
    pub pod: Option<PodName>,
}

/// The Event's `reason`, and the number that stands for the verdict in the hash of its name.
/// Alerts match on the first, and the second prevents duplicates after an upgrade: change neither.
fn reason_and_number(verdict: Verdict) -> (&'static str, isize) {
    match verdict {
        Verdict::Fit => ("NPUFit", 0),
        Verdict::NetworkUnhealthy => ("NPUNetworkUnhealthy", 1),
        Verdict::Withheld => ("NPUWithheld", 2),
        Verdict::Faulty => ("NPUFaulty", 3),
    }
}

impl PendingEvent {
    /// One Event for each pod that has a part of the chip, and then one for the node.
    pub fn all_for(chip: &ChipView, now: Timestamp) -> Vec<Self> {
        let verdict = chip.verdict();
        // With the time at which the reason began, a restarted agent makes the same Event again.
        let unix_ms = match chip.reasons.first() {
            Some(reason) if verdict != Verdict::Fit => reason.since.unix_ms,
            _ => now.unix_ms,
        };
        let message =
            chip_summary(chip).unwrap_or_else(|| format!("{} is fit again", chip.device.id));
        let mut events = Vec::new();
        for pod in pods(&chip.holders) {
            let message = format!("{message}{}", describe_holdings(chip, &pod));
            events.push(Self { verdict, message, unix_ms, pod: Some(pod) });
        }
        events.push(Self { verdict, message, unix_ms, pod: None });
        events
    }

    pub fn namespace(&self) -> &str {
        self.pod.as_ref().map_or("default", |pod| &pod.namespace)
    }

    /// A hash of the contents, so that the API server refuses the same Event a second time.
    fn name(&self, node_name: &str) -> String {
        let (_, verdict_number) = reason_and_number(self.verdict);
        let pod = self.pod.as_ref().map(|pod| (&pod.namespace, &pod.name));
        let mut hasher = DefaultHasher::new();
        (node_name, verdict_number, &self.message, self.unix_ms, pod).hash(&mut hasher);
        format!("npu-agent.{:016x}", hasher.finish())
    }

    /// `pods` supplies the UID of the pod that the Event is about.
    pub fn to_object(&self, node_name: &str, pods: Option<&Pods>) -> serde_json::Result<Event> {
        let involved_object = match &self.pod {
            // Kubelet gives its own node Events the name as UID, and kubectl looks for that.
            None => json!({"kind": "Node", "name": node_name, "uid": node_name}),
            Some(pod) => json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "namespace": pod.namespace,
                "name": pod.name,
                "uid": pods.and_then(|pods| pods.get(pod)).map(|known| &known.uid),
            }),
        };
        let mut message = self.message.clone();
        if self.pod.is_some() && self.verdict == Verdict::Faulty {
            message.push_str(". Kubelet will not evict this pod");
        }
        let (reason, _) = reason_and_number(self.verdict);
        let time = rfc3339(Timestamp { unix_ms: self.unix_ms, ..Timestamp::default() });
        serde_json::from_value(json!({
            "metadata": {"name": self.name(node_name)},
            "involvedObject": involved_object,
            "type": if self.verdict == Verdict::Fit { "Normal" } else { "Warning" },
            "reason": reason,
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
