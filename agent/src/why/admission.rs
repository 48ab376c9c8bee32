//! Why kubelet refused a pod that was already bound to its node.

use super::facts::Subject;
use super::report::{Cause, Finding, ask_for, quoted};

const RECREATE: &str = "Kubelet does not try again: delete the pod and create it anew, as a Job or Deployment does by itself.";

pub fn refusal(pod: &Subject, node: &str) -> Option<Finding> {
    let reason = pod.status.reason.as_deref()?;
    let lacks_devices = reason.starts_with("OutOf") && reason.contains('/');
    if !lacks_devices && !["UnexpectedAdmissionError", "TopologyAffinityError"].contains(&reason) {
        return None;
    }
    let said = pod.status.message.as_deref().unwrap_or_default();
    let has = |phrases: &[&str]| phrases.iter().any(|phrase| said.contains(phrase));
    let status = format!("{} if it happens again.", ask_for("status", node));
    let (cause, why, further) = if has(&["is unfit"]) {
        let why = "The chip that it was to get had just stopped being offered.";
        (Cause::AdmissionChipUnfit, why, status)
    } else if has(&["not get valid pod"]) {
        let why = "This node serves Volcano, and the agent could not give the pod the chips that Volcano chose.";
        let further = if pod.uses_volcano() {
            format!(
                "{} if it happens again, and to read `api-server` and `rbac`.",
                ask_for("doctor", node)
            )
        } else {
            format!("Give it `schedulerName: volcano`, in place of {}.", pod.scheduler())
        };
        (Cause::AdmissionVolcano, why, further)
    } else if has(&["NoNPUResource", "NPUSegmentFailed"]) {
        let why = "Its vNPU could not be made: the chip was not offered or was taken, or has no vNPU of that size.";
        (Cause::AdmissionVnpu, why, status)
    } else if lacks_devices
        || has(&[
            "no healthy devices",
            "devices unavailable",
            "unregistered device",
            "unhealthy devices",
        ])
    {
        let why = "The node offered too few chips when the pod arrived. A chip had just been withheld, the node was paused, or the agent was away, as after a reboot or during its upgrade.";
        (Cause::AdmissionNoHealthyChips, why, status)
    } else if reason == "TopologyAffinityError" {
        let why = "Kubelet's topology policy found no chips and CPUs on the same NUMA node.";
        (Cause::AdmissionOther, why, "Asking for fewer chips or CPUs may help.".to_owned())
    } else {
        (Cause::AdmissionOther, "The cause is none that is known here.", status)
    };
    let message = format!("Kubelet refused the pod. {why} It said: {}", quoted(said));
    Some(Finding::new(cause, message, format!("{RECREATE} {further}")).on([node]))
}
