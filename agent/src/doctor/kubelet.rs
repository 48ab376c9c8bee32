//! Kubelet's sockets, and those of other plugins beside them.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Result, anyhow};
use npu_kubelet::device_plugin::KUBELET_SOCKET;
use npu_kubelet::pod_resources::ListPodResourcesRequest;
use npu_kubelet::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tonic::{Code, Status};

use super::{Evidence, Finding, block_on, no_answer};
use npu_agent_model::CORE_RESOURCE;
use crate::kubelet::pod_resources::TOO_OLD;
use crate::{dra, socket_name};

const NO_KUBERNETES: &str = "no Kubernetes here: no node name, and no folder for device plugins";

/// Lists pods, which changes nothing. The inner error is kubelet's refusal.
fn list(evidence: &Evidence, socket: &Path) -> Result<Result<usize, Status>> {
    let limit = evidence.settings.answer_timeout;
    let call = async {
        let client = PodResourcesListerClient::new(npu_kubelet::connect(socket).await?);
        let reply =
            client.max_decoding_message_size(16 << 20).list(ListPodResourcesRequest {}).await;
        Ok(reply.map(|reply| reply.into_inner().pod_resources.len()))
    };
    let answer = block_on(async { timeout(limit, call).await }).map_err(anyhow::Error::msg)?;
    answer.map_err(|_| anyhow!(no_answer(limit)))?
}

pub fn registration(evidence: &Evidence) -> Finding {
    if !evidence.expects_kubelet() {
        return Finding::skipped(NO_KUBERNETES);
    }
    if evidence.settings.dra {
        let folder = dra::folder(&evidence.settings);
        return match nix::unistd::access(&folder, nix::unistd::AccessFlags::W_OK) {
            Ok(()) => Finding::pass(format!("a socket can be made in {}", folder.display())),
            Err(error) => Finding::fail(
                format!("cannot make a socket in {}: {}", folder.display(), error.desc()),
                "Run as root, and mount plugins_registry from kubelet's --root-dir under kubelet-root.",
            ),
        };
    }
    let folder = &evidence.settings.device_plugin_dir;
    let socket = folder.join(KUBELET_SOCKET);
    // This socket has no call that only reads, so "unimplemented" is the sign of life.
    let why = match list(evidence, &socket) {
        Ok(Err(status)) if status.code() != Code::Unimplemented => status.message().to_owned(),
        Err(error) => error.to_string(),
        Ok(_) => {
            return match nix::unistd::access(folder, nix::unistd::AccessFlags::W_OK) {
                Ok(()) => Finding::pass(format!("{} answers", socket.display())),
                Err(error) => Finding::fail(
                    format!("cannot make a socket in {}: {}", folder.display(), error.desc()),
                    "Run as root, and mount that folder read-write.",
                ),
            };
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
    let (why, cure) = match list(evidence, socket) {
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
    if needed { Finding::fail(seen, cure) } else { Finding::warn(seen, cure) }
}

/// Goes by the names of live sockets. Asking a plugin for its list could take it from kubelet.
pub fn other_plugin(evidence: &Evidence) -> Finding {
    const CURE: &str = "Remove the other plugin's DaemonSet from this node: kubelet uses whichever registered last. Running pods keep their chips.";
    if !evidence.expects_kubelet() {
        return Finding::skipped(NO_KUBERNETES);
    }
    let folder = &evidence.settings.device_plugin_dir;
    let entries = match fs::read_dir(folder) {
        Ok(entries) => entries.flatten(),
        Err(error) => return Finding::skipped(format!("{}: {error}", folder.display())),
    };
    let mut names: Vec<_> = entries.filter_map(|it| it.file_name().into_string().ok()).collect();
    names.sort();
    let (mut findings, mut ours) = (Vec::new(), Vec::new());
    for name in &names {
        let Some(stem) = name.strip_suffix(".sock") else { continue };
        let own_kind = socket_name::stem_of(name);
        let kind = own_kind.unwrap_or(stem);
        let resources = evidence.chips().flat_map(|chip| {
            let partitions = chip.partitions.iter().map(|it| it.resource.as_str());
            partitions.chain([chip.device.resource.as_str()])
        });
        let mut resources = resources.chain([CORE_RESOURCE]);
        let resource = resources.find(|resource| socket_name::stem_for(resource) == kind);
        let related = kind == "npu" || kind.to_lowercase().contains("ascend");
        if resource.is_none() && !related {
            continue;
        }
        match (listens(&folder.join(name)), own_kind, resource) {
            (Some(false), ..) => {}
            (None, ..) => {
                findings.push(Finding::warn(format!("cannot try {name}"), "Run doctor as root."));
            }
            (_, Some(kind), _) if ours.contains(&kind) => findings.push(Finding::fail(
                format!("two instances of npu-agent offer {kind}"),
                "Keep one DaemonSet or service of npu-agent on this node.",
            )),
            (_, Some(kind), _) => ours.push(kind),
            (_, None, Some(resource)) => {
                let seen = format!("another plugin offers {resource} at {name}");
                findings.push(Finding::fail(seen, CURE));
            }
            (_, None, None) => {
                let seen = format!("another plugin at {name} may offer the same chips");
                findings.push(Finding::warn(seen, CURE));
            }
        }
    }
    let finding = findings.into_iter().reduce(Finding::and);
    finding.unwrap_or_else(|| Finding::pass("no other Ascend plugin is listening"))
}

/// Absent if that cannot be told.
fn listens(socket: &Path) -> Option<bool> {
    let connected = block_on(async { UnixStream::connect(socket).await.map(drop) }).ok()?;
    match connected.map_err(|error| error.kind()) {
        Ok(()) | Err(ErrorKind::WouldBlock) => Some(true),
        Err(ErrorKind::ConnectionRefused | ErrorKind::NotFound) => Some(false),
        Err(_) => None,
    }
}
