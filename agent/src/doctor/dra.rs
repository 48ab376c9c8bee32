//! Whether the node's kubelet is of a release on which DRA works.

use super::evidence::Evidence;
use super::report::Finding;

const FIRST_WITH_DRA: [u32; 3] = [1, 34, 0];
const FIRST_WITHOUT_DEADLOCK: [u32; 3] = [1, 34, 2];

pub fn check(evidence: &Evidence) -> Finding {
    if !evidence.settings.dra {
        return Finding::skipped("needed only with dra");
    }
    let Some(info) = evidence.api.node_info() else {
        return Finding::skipped("kubelet's version is in the Node, which was not read");
    };
    let version = &info.kubelet_version;
    match release(version) {
        None => Finding::warn(
            format!("kubelet's version {version:?} cannot be read"),
            "Check that kubelet is 1.34.2 or later.",
        ),
        Some(release) if release < FIRST_WITH_DRA => Finding::fail(
            format!("kubelet {version} lacks the v1 API of DRA"),
            "Upgrade kubelet to 1.34.2 or later, or turn dra off.",
        ),
        Some(release) if release < FIRST_WITHOUT_DEADLOCK => Finding::warn(
            format!(
                "kubelet {version} stops calling a DRA driver once their connection has been idle \
                 for 30 minutes, and pods with claims then hang (kubernetes#133920)"
            ),
            "Upgrade kubelet to 1.34.2 or later. Until then, restart kubelet when such a pod hangs.",
        ),
        Some(_) => Finding::pass(format!("kubelet {version} has DRA")),
    }
}

/// Major, minor and patch, from text such as `v1.34.1+k3s1`.
fn release(version: &str) -> Option<[u32; 3]> {
    let mut parts = version.trim_start_matches('v').split(['.', '-', '+']);
    let mut number = || parts.next()?.parse().ok();
    Some([number()?, number()?, number()?])
}
