//! Whether `container-recovery` could act on this host.

use npu_agent_api::containers::Runtimes;
use npu_agent_model::{ContainerListing, ContainerRecovery};

use super::evidence::Evidence;
use super::report::Finding;
use super::timed_task::block_on_within;

const CURE_FOR_SOCKETS: &str =
    "Start the runtime, run as root, or name its socket in runtime-sockets.";
const CURE_FOR_KUBERNETES: &str =
    "Turn container-recovery off, and use evict-pods under Kubernetes.";

pub fn check(Evidence { settings, .. }: &Evidence) -> Finding {
    if settings.container_recovery == ContainerRecovery::Never {
        return Finding::skipped("container-recovery is off");
    }
    let runtimes = Runtimes::new(settings.containers_config());
    let mut finding = match block_on_within(settings.answer_timeout, runtimes.list(&[])) {
        Ok(listing) => judge(&listing),
        Err(error) => {
            Finding::fail(format!("the runtimes cannot be listed: {error}"), CURE_FOR_SOCKETS)
        }
    };
    if let Some(file) = npu_agent_plugin::kubelet_file(&settings.device_plugin_dir) {
        let seen = format!("{} exists, so no container is stopped", file.display());
        let cure = "Remove that file if Kubernetes has left the host.";
        finding = finding.and(Finding::fail(seen, cure));
    }
    if !settings.hot_reset {
        let seen = "hot-reset is off, so no container is stopped unless the policy turns it on";
        finding = finding.and(Finding::warn(seen, "Set hot-reset."));
    }
    finding
}

fn judge(listing: &ContainerListing) -> Finding {
    let mut findings = Vec::new();
    for socket in &listing.answered {
        let running = listing.containers.iter().filter(|it| it.key.socket == *socket).count();
        findings.push(Finding::pass(format!(
            "{} answers; running containers: {running}",
            socket.display()
        )));
    }
    if let Some(error) = &listing.error {
        findings.push(Finding::fail(error, CURE_FOR_SOCKETS));
    }
    if let Some(container) = listing.containers.iter().find(|it| it.kubernetes) {
        let seen =
            format!("container {} belongs to Kubernetes, so none is stopped", container.name);
        findings.push(Finding::fail(seen, CURE_FOR_KUBERNETES));
    }
    Finding::combine(findings).unwrap_or_else(|| Finding::skipped("no runtime was asked"))
}
