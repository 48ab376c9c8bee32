//! Kubelet's sockets, and those of other plugins beside them.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::Result;
use nix::unistd::{AccessFlags, access};
use npu_agent_api::pod_resources::TOO_OLD;
use npu_agent_model::CORE_RESOURCE;
use npu_agent_plugin::{dra, socket_name};
use npu_kubelet::device_plugin::KUBELET_SOCKET;
use npu_kubelet::pod_resources::ListPodResourcesRequest;
use npu_kubelet::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use tokio::net::UnixStream;
use tonic::{Code, Status};

use super::evidence::Evidence;
use super::report::Finding;
use super::timed_task::{block_on, block_on_within};

const MAX_REPLY_BYTES: usize = 16 << 20;
const NO_KUBERNETES: &str = "no Kubernetes here: no node name, and no folder for device plugins";

/// The outer error is a failure to reach kubelet, and the inner one is kubelet's refusal.
fn count_pods(evidence: &Evidence, socket: &Path) -> Result<Result<usize, Status>> {
    let limit = evidence.settings.answer_timeout;
    let call = async {
        let client = PodResourcesListerClient::new(npu_kubelet::connect(socket).await?);
        let reply = client
            .max_decoding_message_size(MAX_REPLY_BYTES)
            .list(ListPodResourcesRequest {})
            .await;
        Ok(reply.map(|reply| reply.into_inner().pod_resources.len()))
    };
    block_on_within(limit, call)?
}

/// Gives `success` if the agent could create a socket in the directory.
fn check_writable(directory: &Path, success: String, cure: &str) -> Finding {
    match access(directory, AccessFlags::W_OK) {
        Ok(()) => Finding::pass(success),
        Err(error) => Finding::fail(
            format!("cannot make a socket in {}: {}", directory.display(), error.desc()),
            cure,
        ),
    }
}

pub fn registration(evidence: &Evidence) -> Finding {
    if !evidence.expects_kubelet() {
        return Finding::skipped(NO_KUBERNETES);
    }
    if evidence.settings.dra {
        let directory = dra::registry_directory(&evidence.settings.kubelet_root);
        return check_writable(
            &directory,
            format!("a socket can be made in {}", directory.display()),
            "Run as root, and mount plugins_registry from kubelet's --root-dir under kubelet-root.",
        );
    }
    let directory = &evidence.settings.device_plugin_dir;
    let socket = directory.join(KUBELET_SOCKET);
    // This socket has no read-only call. So make a call of another service, and take
    // "unimplemented" as proof that kubelet answers.
    let why = match count_pods(evidence, &socket) {
        Ok(Err(status)) if status.code() != Code::Unimplemented => status.message().to_owned(),
        Err(error) => error.to_string(),
        Ok(_) => {
            let success = format!("{} answers", socket.display());
            return check_writable(
                directory,
                success,
                "Run as root, and mount that folder read-write.",
            );
        }
    };
    Finding::fail(
        format!("{}: {why}", socket.display()),
        "Start or restart kubelet, run as root, and mount the host's /var/lib/kubelet/device-plugins at device-plugin-dir.",
    )
}

pub fn pod_resources(evidence: &Evidence) -> Finding {
    if !evidence.expects_kubelet() {
        return Finding::skipped(NO_KUBERNETES);
    }
    let socket = &evidence.settings.pod_resources_socket;
    let mount = "Mount the folder pod-resources from kubelet's --root-dir, and set pod-resources-socket to the socket in it.";
    let (why, cure) = match count_pods(evidence, socket) {
        Ok(Ok(pods)) => {
            return Finding::pass(format!("{} answers; pods: {pods}", socket.display()));
        }
        Ok(Err(status)) if status.code() == Code::Unimplemented => (
            TOO_OLD.to_owned(),
            "Upgrade kubelet. If it is 1.20 or later, pod-resources-socket names the wrong socket.",
        ),
        Ok(Err(status)) => (status.message().to_owned(), mount),
        Err(error) => (error.to_string(), mount),
    };
    let seen = format!("{}: {why}; the agent cannot tell which pod holds a chip", socket.display());
    let needed = evidence.settings.volcano || evidence.settings.dra;
    Finding::fail_or_warn(needed, seen, cure)
}

/// Judges by the names of the live sockets. Asking a plugin for its devices could take the stream
/// of updates away from kubelet.
pub fn other_plugin(evidence: &Evidence) -> Finding {
    const CURE: &str = "Remove the other plugin's DaemonSet from this node: kubelet uses whichever registered last. Running pods keep their chips.";
    if !evidence.expects_kubelet() {
        return Finding::skipped(NO_KUBERNETES);
    }
    let directory = &evidence.settings.device_plugin_dir;
    let entries = match fs::read_dir(directory) {
        Ok(entries) => entries.flatten(),
        Err(error) => return Finding::skipped(format!("{}: {error}", directory.display())),
    };
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    let resources = our_resources(evidence);
    let mut findings = Vec::new();
    let mut offered_by_agent = BTreeSet::new();
    for name in &names {
        let Some(stem) = name.strip_suffix(".sock") else { continue };
        // This is `Some` if the name has the form that npu-agent gives its sockets.
        let agent_stem = socket_name::stem_of(name);
        let kind = agent_stem.unwrap_or(stem);
        let resource = resources.iter().find(|resource| socket_name::stem_for(resource) == kind);
        let looks_like_npu = kind == "npu" || kind.to_lowercase().contains("ascend");
        if resource.is_none() && !looks_like_npu {
            continue;
        }
        match is_listening(&directory.join(name)) {
            Some(true) => {}
            Some(false) => continue,
            None => {
                findings.push(Finding::warn(format!("cannot try {name}"), "Run doctor as root."));
                continue;
            }
        }
        if agent_stem.is_some() {
            if !offered_by_agent.insert(kind) {
                findings.push(Finding::fail(
                    format!("two instances of npu-agent offer {kind}"),
                    "Keep one DaemonSet or service of npu-agent on this node.",
                ));
            }
        } else if let Some(resource) = resource {
            findings
                .push(Finding::fail(format!("another plugin offers {resource} at {name}"), CURE));
        } else {
            let seen = format!("another plugin at {name} may offer the same chips");
            findings.push(Finding::warn(seen, CURE));
        }
    }
    Finding::combine(findings)
        .unwrap_or_else(|| Finding::pass("no other Ascend plugin is listening"))
}

/// Every resource under which the agent could offer this node's chips.
fn our_resources(evidence: &Evidence) -> Vec<&str> {
    let mut resources = Vec::new();
    for chip in evidence.chips() {
        resources.extend(chip.partitions.iter().map(|partition| partition.resource.as_str()));
        resources.push(chip.device.resource.as_str());
    }
    resources.push(CORE_RESOURCE);
    resources
}

/// `None` if that cannot be determined, as without permission to connect.
fn is_listening(socket: &Path) -> Option<bool> {
    let connected = block_on(UnixStream::connect(socket)).ok()?;
    match connected.map_err(|error| error.kind()) {
        Ok(_) | Err(ErrorKind::WouldBlock) => Some(true),
        Err(ErrorKind::ConnectionRefused | ErrorKind::NotFound) => Some(false),
        Err(_) => None,
    }
}
