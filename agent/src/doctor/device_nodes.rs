//! The device nodes that workloads are given, and who may open them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use npu_agent_model::BackendKind;

use super::evidence::Evidence;
use super::report::Finding;
use crate::config::{BackendChoice, Inject};

const GROUP_READ_WRITE: u32 = 0o060;
const OTHERS_READ_WRITE: u32 = 0o006;

/// Each node by its path on the host, with `None` for a missing one. The error is the finding to
/// give when there are no nodes to check.
fn nodes(evidence: &Evidence) -> Result<BTreeMap<&Path, Option<Metadata>>, Finding> {
    let mock = evidence.settings.backend == BackendChoice::Mock;
    let real_chips: Vec<_> = evidence
        .chips()
        .filter(|chip| !mock || chip.device.backend != BackendKind::Ascend)
        .collect();
    if real_chips.is_empty() {
        let why = if mock { "the mock has no device nodes" } else { "no chip is known" };
        return Err(Finding::skipped(why));
    }
    // A runtime that is asked to mount a missing node leaves a directory in its place.
    let metadata = |path| evidence.host.locate(path)?.metadata().ok().filter(|file| !file.is_dir());
    let wanted = real_chips.into_iter().flat_map(|chip| {
        let of_partitions = chip.partitions.iter().flat_map(|partition| &partition.access.nodes);
        chip.device.access.nodes.iter().chain(of_partitions)
    });
    Ok(wanted.map(|node| (node.host.as_path(), metadata(&node.host))).collect())
}

pub fn presence(evidence: &Evidence) -> Finding {
    let nodes = match nodes(evidence) {
        Ok(nodes) => nodes,
        Err(skipped) => return skipped,
    };
    let missing = nodes.iter().filter(|(_, file)| file.is_none());
    let missing: Vec<_> = missing.map(|(path, _)| path.to_string_lossy()).collect();
    if missing.is_empty() {
        return Finding::pass(format!("all {} are on the host", nodes.len()));
    }
    Finding::fail(
        format!("not on the host, or a folder: {}", missing.join(", ")),
        "Check that host-root shows the host's /dev. If so, remove any folder of that name and reboot, so that the driver makes the nodes again.",
    )
}

pub fn group(evidence: &Evidence) -> Finding {
    let nodes = match nodes(evidence) {
        Ok(nodes) => nodes,
        Err(skipped) => return skipped,
    };
    if evidence.settings.inject == Inject::Cdi {
        return Finding::pass("CDI gives each node to the container's user");
    }
    let mut groups = BTreeSet::new();
    let mut owner_only = Vec::new();
    for (path, file) in &nodes {
        let Some(file) = file else { continue };
        if file.mode() & OTHERS_READ_WRITE == OTHERS_READ_WRITE {
            continue;
        }
        if file.mode() & GROUP_READ_WRITE == GROUP_READ_WRITE {
            groups.insert(file.gid());
        } else {
            owner_only.push(path.to_string_lossy());
        }
    }
    let mut findings: Vec<_> = groups.into_iter().map(|gid| needs_group(evidence, gid)).collect();
    if !owner_only.is_empty() {
        findings.push(Finding::warn(
            format!("only root and the owner can open {}", owner_only.join(", ")),
            "Give the nodes mode 0660 and the driver's group, with a udev rule.",
        ));
    }
    Finding::combine(findings).unwrap_or_else(|| Finding::pass("any user can open the nodes"))
}

fn needs_group(evidence: &Evidence, gid: u32) -> Finding {
    let table = evidence.host.read("/etc/group").unwrap_or_default();
    let name = table.lines().find_map(|line| {
        // A line is `name:password:gid:members`.
        let mut fields = line.split(':');
        let name = fields.next()?;
        (fields.nth(1)?.parse() == Ok(gid)).then(|| format!(" ({name})"))
    });
    let seen = format!("a pod that is not root needs group {gid}{}", name.unwrap_or_default());
    Finding::warn(
        seen,
        format!(
            "Give such pods `securityContext.supplementalGroups: [{gid}]`, or set inject to cdi."
        ),
    )
}
