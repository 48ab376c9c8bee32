//! Why a pod that has chips does not start, or cannot use them.

use k8s_openapi::api::core::v1::{Container, ContainerStatus};

use super::facts::{Facts, Subject};
use super::report::{Cause, Finding, ask_for, quoted};

const MAX_LOGS: usize = 8;
const ORDINARY_WAITS: [&str; 2] = ["ContainerCreating", "PodInitializing"];

pub fn statuses(pod: &Subject) -> impl Iterator<Item = &ContainerStatus> {
    let lists = [&pod.status.init_container_statuses, &pod.status.container_statuses];
    lists.into_iter().flatten().flatten()
}

/// The containers that have run.
pub fn logs_to_read(pod: &Subject) -> Vec<String> {
    let has_run = statuses(pod).filter_map(|container| {
        let state = container.state.as_ref()?;
        let has_run_before =
            container.last_state.as_ref().is_some_and(|last| last.terminated.is_some());
        // For a container that waits to be restarted, kubelet serves the last run's log anyway.
        (state.waiting.is_none() || has_run_before).then(|| container.name.clone())
    });
    has_run.take(MAX_LOGS).collect()
}

pub fn explain(facts: &Facts, pod: &Subject, node: &str) -> Vec<Finding> {
    let mut findings = Vec::new();
    let has_started = !logs_to_read(pod).is_empty();
    if !has_started && let Some(said) = facts.latest_message("FailedPrepareDynamicResources") {
        findings.push(Finding::new(
            Cause::ClaimNotPrepared,
            format!("Kubelet cannot prepare the pod's claim: {}", quoted(said)),
            format!("Kubelet keeps trying. To get other chips, delete the pod and its claim, and create them again. {}.", ask_for("status", node)),
        ));
    }
    for container in statuses(pod) {
        findings
            .extend(runtime_messages(container).find_map(|said| in_runtime_message(said, node)));
    }
    for (container, log) in &facts.logs {
        findings.extend(log.lines().rev().find_map(|line| in_log(line, pod, container, node)));
    }
    findings.dedup_by_key(|finding| finding.cause);
    findings
}

/// What else is wrong with the pod, for when nothing points to its chips.
pub fn other_trouble(pod: &Subject) -> Option<Finding> {
    let of_container = statuses(pod).find_map(|container| {
        let state = container.state.as_ref()?;
        let what = match (&state.waiting, &state.terminated) {
            (Some(waiting), _) => {
                let reason =
                    waiting.reason.as_deref().filter(|reason| !ORDINARY_WAITS.contains(reason))?;
                format!(
                    "waits with {reason}: {}",
                    quoted(waiting.message.as_deref().unwrap_or_default())
                )
            }
            (_, Some(exit)) if exit.exit_code != 0 => {
                format!(
                    "ended with code {} ({})",
                    exit.exit_code,
                    exit.reason.as_deref().unwrap_or("Error")
                )
            }
            _ => return None,
        };
        Some(format!("Its container {} {what}.", container.name))
    });
    let of_pod = || match pod.phase() {
        "Failed" => Some(format!(
            "It has failed: {}.",
            quoted(pod.status.message.as_deref().unwrap_or_default())
        )),
        "Pending" => Some("It has a node, and is still being started there.".to_owned()),
        _ => None,
    };
    let message =
        format!("{} Nothing that was read points to its chips.", of_container.or_else(of_pod)?);
    Some(Finding::new(
        Cause::NotTheChips,
        message,
        "See `kubectl describe pod` and `kubectl logs`.",
    ))
}

/// What the container runtime said about a container that does not run now.
fn runtime_messages(container: &ContainerStatus) -> impl Iterator<Item = &String> {
    let is_running = container.state.as_ref().is_some_and(|state| state.running.is_some());
    let states = [&container.state, &container.last_state]
        .into_iter()
        .flatten()
        .filter(move |_| !is_running);
    states.flat_map(|state| {
        let waiting = state.waiting.iter().flat_map(|waiting| &waiting.message);
        waiting.chain(state.terminated.iter().flat_map(|exit| &exit.message))
    })
}

fn in_runtime_message(said: &str, node: &str) -> Option<Finding> {
    let (cause, what, check) = if said.contains("CDI device") {
        (Cause::Cdi, "The container runtime cannot find the description of the pod's chips", "cdi")
    } else if said.contains("davinci") && said.contains("no such file") {
        (
            Cause::DeviceNodeMissing,
            "A device file of the pod's chips is missing on the node",
            "device-nodes",
        )
    } else {
        return None;
    };
    let next = format!("The fault is the node's. {}, and read `{check}`.", ask_for("doctor", node));
    Some(Finding::new(cause, format!("{what}: {}", quoted(said)), next))
}

fn in_log(line: &str, pod: &Subject, container: &str, node: &str) -> Option<Finding> {
    let lower = line.to_lowercase();
    let has_any = |words: &[&str]| words.iter().any(|word| lower.contains(word));
    let (cause, what, next) = if has_any(&["/dev/davinci", "/dev/devmm_svm", "/dev/hisi_hdc"])
        && has_any(&["permission denied"])
    {
        let next = format!(
            "A pod that is not root needs the device files' group in `securityContext.supplementalGroups`. It never needs to be privileged. `ls -ln /dev/davinci_manager` in the pod shows the group, and so does `device-group` in `kubectl npu doctor --node {node}`."
        );
        (Cause::DevicePermission, "may not open its chip", next)
    } else if has_code_8020(line) {
        let next = format!(
            "{}, and look for a process that has no pod. `privileges` in `doctor` says whether the agent is the cause.",
            ask_for("status", node)
        );
        (
            Cause::ChipClaimedElsewhere,
            "was refused by the driver, because another container has claimed the chip",
            next,
        )
    } else if has_any(&["libascend_hal.so", "libdcmi.so", "libdrvdsmi_host.so", "libc_sec.so"])
        && has_any(&["cannot open shared object"])
    {
        let next = "Add /usr/local/Ascend/driver/lib64/driver and /usr/local/Ascend/driver/lib64/common to the image's LD_LIBRARY_PATH. If the pod has no such folders, mount the host's /usr/local/Ascend/driver.";
        (Cause::DriverLibrary, "cannot load the driver's library", next.to_owned())
    } else {
        return None;
    };
    // A container with no chips of its own fails in the same ways, for another reason.
    let own = pod.spec.containers.iter().find(|own| own.name == container);
    let next = if own.is_some_and(asks_for_nothing) {
        "This container asks for no chips. Add them to its own resources.limits.".to_owned()
    } else {
        next
    };
    Some(Finding::new(
        cause,
        format!("Its container {container} {what}. Its log has: {}", quoted(line)),
        next,
    ))
}

fn asks_for_nothing(container: &Container) -> bool {
    container.resources.as_ref().is_none_or(|resources| {
        resources.claims.is_none()
            && !resources.limits.iter().flatten().any(|(name, _)| name.contains('/'))
    })
}

/// The number by itself, and not as part of one such as `step-8020` or `-8020.5`.
fn has_code_8020(line: &str) -> bool {
    let is_part = |character: char| character.is_alphanumeric() || "-._".contains(character);
    line.split(|character| !is_part(character)).any(|word| word.trim_end_matches('.') == "-8020")
}

/// A caution for a pod that may lack the group, which cannot be seen from outside it.
pub fn unchecked_group(pod: &Subject) -> Option<String> {
    let shared = pod.spec.security_context.clone().unwrap_or_default();
    let mut users =
        pod.spec.containers.iter().filter(|own| !asks_for_nothing(own)).map(|container| {
            container
                .security_context
                .as_ref()
                .and_then(|own| own.run_as_user)
                .or(shared.run_as_user)
        });
    let user = users.find_map(|user| user.filter(|user| *user != 0))?;
    // Claims come through CDI, which gives the device files to the container's user.
    (shared.supplemental_groups.is_none() && pod.spec.resource_claims.is_none()).then(|| {
        format!("Whether user {user} may open /dev/davinci*: unless the node uses CDI, the pod needs their group in supplementalGroups.")
    })
}
