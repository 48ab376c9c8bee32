//! The device nodes that workloads are given, and who may open them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{Evidence, Finding};
use crate::config::{BackendChoice, Inject};
use npu_agent_model::BackendKind;

/// Each node by its path on the host, or why there are none to look at.
fn nodes(evidence: &Evidence) -> Result<BTreeMap<&Path, Option<Metadata>>, Finding> {
    let mock = evidence.settings.backend == BackendChoice::Mock;
    let real = || evidence.chips().filter(|it| !mock || it.device.backend != BackendKind::Ascend);
    if mock && real().next().is_none() {
        return Err(Finding::skipped("the mock has no device nodes"));
    }
    if real().next().is_none() {
        return Err(Finding::skipped("no chip is known"));
    }
    // A runtime that is asked to mount a missing node leaves a folder in its place.
    let look = |path| evidence.host.locate(path)?.metadata().ok().filter(|file| !file.is_dir());
    let wanted = real().flat_map(|chip| {
        let partitions = chip.partitions.iter().flat_map(|it| &it.access.nodes);
        chip.device.access.nodes.iter().chain(partitions)
    });
    Ok(wanted.map(|node| (node.host.as_path(), look(&node.host))).collect())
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
    let (mut groups, mut closed) = (BTreeSet::new(), Vec::new());
    for (path, file) in nodes.iter().filter_map(|(path, file)| Some((path, file.as_ref()?))) {
        match file.mode() {
            mode if mode & 0o006 == 0o006 => {}
            mode if mode & 0o060 == 0o060 => drop(groups.insert(file.gid())),
            _ => closed.push(path.to_string_lossy()),
        }
    }
    let closed = (!closed.is_empty()).then(|| {
        Finding::warn(
            format!("only root and the owner can open {}", closed.join(", ")),
            "Give the nodes mode 0660 and the driver's group, with a udev rule.",
        )
    });
    let needs = groups.into_iter().map(|gid| needs_group(evidence, gid));
    let finding = needs.chain(closed).reduce(Finding::and);
    finding.unwrap_or_else(|| Finding::pass("any user can open the nodes"))
}

fn needs_group(evidence: &Evidence, gid: u32) -> Finding {
    let table = evidence.host.read("/etc/group").unwrap_or_default();
    let name = table.lines().find_map(|line| {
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
