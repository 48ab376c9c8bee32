//! Reads the API server's refusal of an Eviction. Several causes share a status code, and only the
//! message tells them apart.

use kube::core::Status;
use npu_agent_api::status::{CONFLICT, FIRST_SERVER_ERROR, FORBIDDEN, NOT_FOUND, REQUEST_TIMEOUT};
use npu_agent_model::{EvictionAnswer, abridged, printable};

/// The longest name of a Kubernetes object.
const MAX_NAME_BYTES: usize = 253;

pub fn classify(status: &Status) -> EvictionAnswer {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    if let Some(cause) = causes.find(|cause| cause.reason == "DisruptionBudget") {
        return EvictionAnswer::Budget(budget_in(&cause.message));
    }
    let says = |words| status.message.contains(words);
    let why = printable(&abridged(&status.message));
    match status.code {
        // The core never asks again for a pod that has gone, and a proxy can answer with 404 too.
        NOT_FOUND if says("\" not found") => EvictionAnswer::Gone,
        // Two evictions that update one budget at the same time also get a conflict.
        CONFLICT if says("UID") => EvictionAnswer::Gone,
        // The chart's admission policy compares the UIDs before the API server does.
        FORBIDDEN if says("another UID") => EvictionAnswer::Gone,
        _ if says("more than one PodDisruptionBudget") => EvictionAnswer::SeveralBudgets,
        _ if says("violate the pod's disruption budget") => EvictionAnswer::Budget(None),
        REQUEST_TIMEOUT | FIRST_SERVER_ERROR.. => EvictionAnswer::Unknown(why),
        code if why.is_empty() => EvictionAnswer::Refused(format!("status {code}")),
        _ => EvictionAnswer::Refused(why),
    }
}

/// The rest of the message has counts of pods, which change from one attempt to the next.
fn budget_in(message: &str) -> Option<String> {
    let (name, _) = message.strip_prefix("The disruption budget ")?.split_once(' ')?;
    (name.len() <= MAX_NAME_BYTES).then(|| printable(name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const BUDGET: &str = "Cannot evict pod as it would violate the pod's disruption budget.";

    fn answer(code: u16, message: &str, cause: Option<&str>) -> EvictionAnswer {
        let causes = cause.map(|cause| json!({"reason": "DisruptionBudget", "message": cause}));
        let details = json!({"causes": Vec::from_iter(causes)});
        let status = json!({"code": code, "message": message, "details": details});
        classify(&serde_json::from_value(status).unwrap())
    }

    #[test]
    fn a_budget_is_named_and_is_not_taken_for_a_rate_limit() {
        for cause in [
            "The disruption budget web needs 1 healthy pods and has 1 currently",
            "The disruption budget web is still being processed by the server.",
        ] {
            assert_eq!(
                answer(429, BUDGET, Some(cause)),
                EvictionAnswer::Budget(Some("web".into()))
            );
        }
        assert_eq!(answer(429, BUDGET, Some("other words")), EvictionAnswer::Budget(None));
        assert_eq!(answer(429, BUDGET, None), EvictionAnswer::Budget(None));
        assert_eq!(answer(429, "Too many", None), EvictionAnswer::Refused("Too many".into()));
        let two = "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.";
        assert_eq!(answer(500, two, None), EvictionAnswer::SeveralBudgets);
    }

    #[test]
    fn only_a_missing_or_replaced_pod_counts_as_gone() {
        for (code, message) in [
            (404, "pods \"web-0\" not found"),
            (409, "the UID in the precondition (1) does not match the UID in record (2)"),
            (403, "ValidatingAdmissionPolicy denied request: the pod has another UID"),
        ] {
            assert_eq!(answer(code, message, None), EvictionAnswer::Gone);
        }
        for (code, message) in [
            (404, "404 page not found"),
            (404, "the server could not find the requested resource"),
            (409, "the object has been modified"),
            (403, "npu-agent must label its Eviction and give the pod's UID"),
        ] {
            assert_eq!(answer(code, message, None), EvictionAnswer::Refused(message.into()));
        }
    }

    #[test]
    fn a_server_error_leaves_open_whether_the_pod_was_evicted() {
        assert_eq!(answer(504, "time\nout", None), EvictionAnswer::Unknown("time out".into()));
    }
}
