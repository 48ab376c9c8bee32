//! The process's privileges, and the host's root disk.

use std::fs;
use std::path::Path;

use nix::sys::statvfs::statvfs;
use npu_agent_model::BackendKind;
use npu_agent_probe::privileges::Privileges;

use super::evidence::Evidence;
use super::report::Finding;
use crate::config::BackendChoice;

/// Kubelet's default eviction thresholds, for the disk of the images and for its own.
const IMAGES_PERCENT: f64 = 85.0;
const NODE_PERCENT: f64 = 90.0;

pub fn privileges(Evidence { settings, surveys, .. }: &Evidence) -> Finding {
    const CURE: &str = "Give the agent's container `privileged: true`, the host's users and no read-only cgroup mount. On a host, run as root, or set allow-unprivileged.";
    if settings.backend == BackendChoice::Mock {
        return Finding::skipped("the mock needs none");
    }
    if !surveys.is_empty() && surveys.iter().all(|survey| survey.driver != BackendKind::Ascend) {
        return Finding::skipped("reading sysfs needs none");
    }
    let shortfall = match Privileges::of_this_process().map(|held| held.shortfall()) {
        Ok(Some(shortfall)) => shortfall,
        Ok(None) => return Finding::pass("every privilege that the driver asks for"),
        Err(error) => return Finding::fail(format!("{error:#}"), "Mount /proc."),
    };
    if !settings.allow_unprivileged {
        Finding::fail(format!("running {shortfall}, so the driver is not opened"), CURE)
    } else if in_container(&settings.host_root) {
        let seen = format!(
            "running in a container, {shortfall}, so opening the driver can claim the chips and lock workloads out"
        );
        Finding::warn(seen, "Give the agent's container `privileged: true`.")
    } else {
        Finding::pass(format!(
            "running {shortfall}, with allow-unprivileged, which is safe only outside a container"
        ))
    }
}

/// Whether our mount namespace is known to differ from that of the host's first process.
pub fn in_container(host_root: &Path) -> bool {
    let ours = fs::read_link("/proc/self/ns/mnt");
    let hosts = fs::read_link(host_root.join("proc/1/ns/mnt"));
    matches!((ours, hosts), (Ok(ours), Ok(hosts)) if ours != hosts)
}

pub fn disk(evidence: &Evidence) -> Finding {
    let root = &evidence.settings.host_root;
    match statvfs(root) {
        Ok(disk) if disk.blocks() == 0 => Finding::skipped("the root disk states no size"),
        // Like kubelet, count the blocks that are reserved for root as used.
        Ok(disk) => fullness(
            100.0 - 100.0 * disk.blocks_available() as f64 / disk.blocks() as f64,
            evidence.expects_kubelet(),
        ),
        Err(error) => Finding::fail(
            format!("{}: {}", root.display(), error.desc()),
            "Set host-root to where the host's / is mounted.",
        ),
    }
}

fn fullness(percent: f64, kubelet: bool) -> Finding {
    let seen = format!("the root disk is {percent:.1}% full");
    let evicts = format!("{seen}; by default kubelet starts evicting pods at {IMAGES_PERCENT}%");
    let cure = "Free space: `crictl rmi --prune`, `journalctl --vacuum-size=500M`, and old driver logs in /var/log/npu.";
    if percent <= IMAGES_PERCENT {
        Finding::pass(seen)
    } else if kubelet {
        Finding::fail_or_warn(percent > NODE_PERCENT, evicts, cure)
    } else {
        Finding::warn(seen, cure)
    }
}

#[cfg(test)]
mod tests {
    use super::super::report::Status::{Fail, Pass, Warn};
    use super::*;

    #[test]
    fn a_full_disk_fails_only_where_kubelet_would_evict() {
        let cases =
            [(85.0, true, Pass), (85.1, true, Warn), (90.1, true, Fail), (99.0, false, Warn)];
        for (percent, kubelet, expected) in cases {
            let finding = fullness(percent, kubelet);
            assert_eq!((finding.status, finding.cures.is_empty()), (expected, expected == Pass));
        }
    }
}
