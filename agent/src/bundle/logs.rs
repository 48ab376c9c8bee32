//! The agent's log as the host has stored it, which reaches back before a restart or a crash.

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use npu_hal::Host;
use tokio::process::Command;

use super::archive::{Item, Part};
use super::collect::Deadline;
use super::files::read_end;
use super::program;

/// Kubelet's layout below this is `NAMESPACE_POD_UID/CONTAINER/RESTARTS.log`.
const POD_LOGS: &str = "/var/log/pods";
const CONTAINER: &str = "npu-agent";
const MAX_POD_LOGS: usize = 4;
const MAX_LOG_BYTES: u64 = 2 << 20;
const JOURNALCTL: [&str; 2] = ["/usr/bin/journalctl", "/bin/journalctl"];
/// The newest lines come first, so that the limit of size cuts the oldest.
const JOURNAL_QUERY: &str =
    "--unit=npu-agent --reverse --lines=20000 --output=short-iso-precise --utc --quiet --no-pager";

/// In a pod, that pod's logs. On the host, those of every container with the agent's name.
pub fn of_pods(host: &Host) -> Part {
    // A pod's host name is its own name.
    let own_name = std::env::var("HOSTNAME").unwrap_or_default();
    let mut pods = host.entries(POD_LOGS);
    let is_own = |pod: &PathBuf| pod_name(pod) == Some(&own_name);
    let is_in_pod = pods.iter().any(is_own);
    let containers: Vec<_> = if is_in_pod {
        pods.retain(is_own);
        let all: Vec<_> = pods.iter().flat_map(|pod| host.entries(pod)).collect();
        // In the vendor's manifest the only container has another name.
        let is_only = all.len() == 1;
        all.into_iter().filter(|container| is_only || container.ends_with(CONTAINER)).collect()
    } else {
        pods.iter().map(|pod| pod.join(CONTAINER)).collect()
    };

    let mut logs = Vec::new();
    for source in containers.iter().flat_map(|container| host.entries(container)) {
        // Older logs are compressed.
        if source.extension() != Some(OsStr::new("gz"))
            && let Some(path) = host.locate(&source)
        {
            logs.push((path.metadata().and_then(|file| file.modified()).ok(), source, path));
        }
    }
    logs.sort_by_key(|(modified, ..)| Reverse(*modified));

    let mut part = Part::default();
    for (number, (_, source, path)) in logs.iter().take(MAX_POD_LOGS).enumerate() {
        match read_end(path, MAX_LOG_BYTES) {
            Ok((text, is_cut)) => {
                let item = Item::text(format!("logs/pod-{number}.log"), &text);
                part.items.push(item.with_source(source).cut_if(is_cut));
            }
            Err(error) => part.gaps.push(format!("{}: {error}", source.display())),
        }
    }
    part
}

fn pod_name(directory: &Path) -> Option<&str> {
    directory.file_name()?.to_str()?.split('_').nth(1)
}

pub async fn journal(host: Host, deadline: Deadline) -> Result<Part> {
    let find = move || {
        let found = JOURNALCTL.iter().find_map(|path| host.locate(path));
        found.context("the host has no journalctl")
    };
    let mut command = Command::new(deadline.blocking(find).await?);
    command.args(JOURNAL_QUERY.split(' '));
    let output = program::run(command, None, MAX_LOG_BYTES).await?;
    if let Some(status) = output.status {
        ensure!(status.success(), "journalctl: {status}: {}", output.first_line());
    }
    ensure!(!output.text.is_empty(), "it has no line of the unit npu-agent");
    let oldest_first: String = output.text.lines().rev().flat_map(|line| [line, "\n"]).collect();
    let item = Item::text("logs/journal.log", &oldest_first).cut_if(output.status.is_none());
    Ok(Part::of([item]))
}
