//! The pods that are never evicted.

use npu_agent_model::{EVICT_ANNOTATION, Pod, Spared, excerpt};

/// `named_claim` is a claim of ours that the pod names directly.
pub fn spared(pod: &Pod, named_claim: Option<&String>) -> Option<Spared> {
    let opted_in = match pod.annotations.get(EVICT_ANNOTATION) {
        None => false,
        Some(value) if value.eq_ignore_ascii_case("true") => true,
        Some(value) if value.eq_ignore_ascii_case("false") => return Some(Spared::OptedOut),
        Some(value) => return Some(Spared::UnclearAnnotation(excerpt(value))),
    };
    if pod.is_static {
        Some(Spared::Static)
    } else if pod.controller.as_deref() == Some("DaemonSet") {
        Some(Spared::DaemonSet)
    } else if pod.critical {
        Some(Spared::Critical)
    } else if pod.volcano_reschedules {
        Some(Spared::Volcano)
    } else if opted_in {
        None
    } else if pod.controller.is_none() {
        Some(Spared::NoController)
    } else {
        named_claim.cloned().map(Spared::NamedClaim)
    }
}
