//! Node conditions, and the patches that set them.

use k8s_openapi::api::core::v1::{Node, NodeCondition};
use npu_agent_model::{ChipView, Impact, printable};
use serde_json::{Value, json};

const MAX_MESSAGE_CHARACTERS: usize = 2048;

/// A condition as it should be.
pub struct Condition {
    /// The condition's `type`.
    pub kind: &'static str,
    pub status: &'static str,
    pub reason: &'static str,
    pub message: String,
}

impl Condition {
    /// The entry for a strategic patch of `status.conditions`, unless the node already has this
    /// status and message. There is no heartbeat, since an idle agent writes nothing.
    pub fn patch(&self, node: &Node, now: &str) -> Option<Value> {
        let same_status = conditions(node)
            .find(|present| present.type_ == self.kind && present.status == self.status);
        if same_status.is_some_and(|present| present.message.as_ref() == Some(&self.message)) {
            return None;
        }
        let last_transition = same_status.and_then(|present| present.last_transition_time.as_ref());
        Some(json!({
            "type": self.kind,
            "status": self.status,
            "reason": self.reason,
            "message": self.message,
            "lastHeartbeatTime": now,
            "lastTransitionTime": last_transition.map_or(json!(now), |time| json!(time)),
        }))
    }
}

pub fn conditions(node: &Node) -> impl Iterator<Item = &NodeCondition> {
    node.status.iter().flat_map(|status| status.conditions.iter().flatten())
}

/// Joins problems into a message of bounded length.
pub fn message(problems: &[String]) -> String {
    printable(&problems.join("; ")).chars().take(MAX_MESSAGE_CHARACTERS).collect()
}

/// A chip's worst reason, in a text that stays the same while the reason lasts.
pub fn chip_summary(chip: &ChipView) -> Option<String> {
    let mut reasons = chip.reasons.iter();
    let worst =
        reasons.find(|reason| reason.impact > Impact::Report || reason.cause.breaks_network())?;
    let code = match worst.cause.coded() {
        Some((code, level)) => format!(" {code} ({level})"),
        None => String::new(),
    };
    let summary = format!("{}: {}{code}: {}", chip.device.id, worst.cause.kind(), worst.cause);
    Some(printable(&summary))
}
