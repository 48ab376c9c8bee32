//! The host's files that a 950's driver and jobs depend on.

use npu_agent_model::BackendKind;
use npu_hal::ascend::host_files::{ROOT_INFO, root_info_problem, umdk_libraries};

use super::evidence::Evidence;
use super::report::Finding;
use crate::config::BackendChoice;

pub fn check(evidence: &Evidence) -> Finding {
    if evidence.settings.backend == BackendChoice::Mock {
        return Finding::skipped("the mock gives containers no files");
    }
    if evidence.surveys.iter().all(|survey| survey.driver != BackendKind::Ascend) {
        return Finding::skipped("only Ascend chips are checked");
    }
    let findings = [umdk(evidence), root_info(evidence)].into_iter().flatten();
    Finding::combine(findings).unwrap_or_else(|| Finding::pass("none is known to break jobs"))
}

fn umdk(Evidence { host, .. }: &Evidence) -> Option<Finding> {
    host.locate("/sys/class/unified_bus")?;
    Some(if umdk_libraries(host).is_empty() {
        Finding::warn(
            "this is a UnifiedBus machine, and its /usr/lib64 has no liburma for the driver and for jobs",
            "Install UMDK on the host: umdk-urma-lib on openEuler.",
        )
    } else {
        Finding::pass("UMDK's libraries are in /usr/lib64")
    })
}

fn root_info(evidence: &Evidence) -> Option<Finding> {
    // The file matters only to the 950, which is the only Ascend chip that has no card.
    let has_950 = evidence.chips().any(|chip| {
        chip.described && chip.device.backend == BackendKind::Ascend && chip.device.card.is_none()
    });
    if !has_950 {
        return None;
    }
    let problem = root_info_problem(&evidence.host)?;
    let seen = format!("{ROOT_INFO} {problem}, which fails every job on several 950 chips");
    let cure = format!("Remove {ROOT_INFO}, or generate it again for this driver.");
    Some(if evidence.settings.injects_through_runtime() && !evidence.settings.dra {
        Finding::fail(format!("{seen}; Ascend Docker Runtime mounts it all the same"), cure)
    } else {
        Finding::warn(format!("{seen}; containers are not given it, unless they mount it"), cure)
    })
}
