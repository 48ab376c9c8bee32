//! Reads from a Pod what would replace it, and so whether it may be evicted.

use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

/// Kubelet puts it on the API server's copy of a static pod.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
/// The priority of `system-cluster-critical`. Users' classes end at half of it.
const LOWEST_CRITICAL_PRIORITY: i32 = 2_000_000_000;

const RESCHEDULING_LABEL: &str = "fault-scheduling";
/// With any other value, the vendor's plugin for Volcano leaves a faulty job alone.
const RESCHEDULING_VALUES: [&str; 4] = ["grace", "force", "external-grace", "external-force"];
/// The API groups of Volcano's Job and of the vendor's AscendJob.
const VOLCANO_JOB_GROUPS: [&str; 2] = ["batch.volcano.sh/", "mindxdl.gitee.com/"];

pub fn controller(metadata: &ObjectMeta) -> Option<&OwnerReference> {
    metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))
}

pub fn is_static(metadata: &ObjectMeta) -> bool {
    metadata.annotations.as_ref().is_some_and(|all| all.contains_key(MIRROR_ANNOTATION))
}

pub fn is_critical(spec: &PodSpec) -> bool {
    // The API server fills in the number from the class, unless that admission plugin is off.
    let class = spec.priority_class_name.as_deref();
    spec.priority >= Some(LOWEST_CRITICAL_PRIORITY)
        || matches!(class, Some("system-cluster-critical" | "system-node-critical"))
}

/// Volcano takes the label from a job's pods and from its PodGroup. A Volcano Job or an AscendJob
/// usually has it only on the PodGroup, which the agent cannot read, so their pods count as
/// rescheduled unless they have a label that says otherwise.
pub fn volcano_reschedules(metadata: &ObjectMeta, spec: &PodSpec) -> bool {
    if !spec.scheduler_name.as_ref().is_some_and(|name| name.starts_with("volcano")) {
        return false;
    }
    match metadata.labels.as_ref().and_then(|labels| labels.get(RESCHEDULING_LABEL)) {
        Some(value) => RESCHEDULING_VALUES.contains(&value.as_str()),
        None => controller(metadata).is_some_and(|owner| {
            VOLCANO_JOB_GROUPS.iter().any(|group| owner.api_version.starts_with(group))
        }),
    }
}

/// The claims that every pod of the same template shares.
pub fn named_claims(spec: &PodSpec) -> Vec<String> {
    let claims = spec.resource_claims.iter().flatten();
    claims.filter_map(|claim| claim.resource_claim_name.clone()).collect()
}
