//! What the host's files say about sockets and containers.
#![expect(clippy::disallowed_methods, reason = "these calls run on the worker")]

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::stat::makedev;
use npu_agent_engine::BlockingWorker;
use npu_hal::{Device, Host};

use crate::runtime::{Devices, SpecNode};

#[derive(Clone)]
pub struct HostFiles {
    root: PathBuf,
    host: Host,
    files: BlockingWorker,
    /// The variable in which a container names its chips to the vendor's runtime.
    variable: Option<String>,
    /// The host path of each chip's own device node.
    chip_nodes: Vec<PathBuf>,
}

impl HostFiles {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            host: Host::new(root),
            files: BlockingWorker::default(),
            variable: None,
            chip_nodes: Vec::new(),
        }
    }

    pub fn set_chips<'a>(&mut self, chips: impl Iterator<Item = &'a Device>) {
        self.chip_nodes.clear();
        for Device { access, .. } in chips {
            self.chip_nodes.extend(access.nodes.last().map(|node| node.host.clone()));
            if let Some(hook) = &access.runtime {
                self.variable = Some(hook.list_variable.clone());
            }
        }
    }

    pub fn devices(&self, nodes: impl Iterator<Item = PathBuf>, environment: &[String]) -> Devices {
        match &self.variable {
            Some(variable) => Devices::new(nodes, environment, variable),
            None => Devices::new(nodes, &[], ""),
        }
    }

    /// The paths that have a socket. Of several that lead to the same one, only the first is kept.
    pub async fn sockets(&self, mut paths: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
        let host = self.host.clone();
        let job = move || {
            let mut seen = BTreeSet::new();
            let is_socket =
                |path: &Path| path.metadata().is_ok_and(|it| it.file_type().is_socket());
            paths.retain(|path| {
                host.locate(path).is_some_and(|it| is_socket(&it) && seen.insert(it))
            });
            paths
        };
        Ok(self.files.run(job).await?)
    }

    /// Where the agent finds a path of the host.
    pub async fn locate(&self, path: &Path) -> Result<PathBuf> {
        let (host, path) = (self.host.clone(), path.to_owned());
        self.files.run(move || host.locate(path)).await?.context("it does not exist")
    }

    /// Whether the agent runs in the container with this id and first process.
    pub async fn is_own(&self, id: &str, pid: u32) -> Result<bool> {
        let theirs = self.root.join(format!("proc/{pid}/ns/mnt"));
        // Without the host's processes, the file that Docker mounts as /etc/hostname tells.
        let hostname = format!("/{id}/hostname /etc/hostname ");
        let job = move || {
            let namespaces = (fs::read_link("/proc/self/ns/mnt"), fs::read_link(theirs));
            matches!(namespaces, (Ok(ours), Ok(theirs)) if ours == theirs)
                || fs::read_to_string("/proc/self/mountinfo").is_ok_and(|it| it.contains(&hostname))
        };
        Ok(self.files.run(job).await?)
    }

    /// The host paths of a spec's device nodes. A spec has only the paths in the container, and a
    /// chip may be given another chip's. So the device numbers decide, where chips differ in them.
    pub async fn host_paths(&self, nodes: Vec<SpecNode>) -> Result<Vec<PathBuf>> {
        let (host, chip_nodes) = (self.host.clone(), self.chip_nodes.clone());
        let job = move || {
            let number_of = |path: &PathBuf| {
                let file = host.locate(path)?.metadata().ok()?;
                file.file_type().is_char_device().then(|| file.rdev())
            };
            let chips: Vec<_> = chip_nodes.iter().map(|path| (path, number_of(path))).collect();
            let host_path = |node: SpecNode| {
                let number = Some(makedev(node.major, node.minor));
                let mut same = chips.iter().filter(|(_, its)| *its == number);
                match (same.next(), same.next()) {
                    (Some((path, _)), None) => Some((*path).clone()),
                    // It only has a chip's name, as a vNPU does.
                    (None, _) if number_of(&node.path).is_some() => None,
                    _ => Some(node.path),
                }
            };
            nodes.into_iter().filter_map(host_path).collect()
        };
        Ok(self.files.run(job).await?)
    }

    /// Whether a process other than a shim of containerd has this pipe open.
    pub async fn has_client(&self, pipe: &Path) -> Result<bool> {
        let (processes, pipe) = (self.root.join("proc"), pipe.to_owned());
        let job = move || {
            let is_shim = |process: &Path| {
                fs::read_to_string(process.join("comm"))
                    .is_ok_and(|it| it.starts_with("containerd-shim"))
            };
            let has_pipe = |process: &Path| {
                let mut files = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
                files.any(|file| {
                    fs::read_link(file.path()).is_ok_and(|target| is_same_pipe(&target, &pipe))
                })
            };
            let mut all = fs::read_dir(processes)?.flatten().map(|entry| entry.path());
            Ok(all.any(|process| has_pipe(&process) && !is_shim(&process)))
        };
        self.files.run(job).await?
    }
}

/// A client makes its pipes in a directory with a random name, and may name the directories above
/// that through a link.
fn is_same_pipe(one: &Path, other: &Path) -> bool {
    one.iter().rev().take(2).eq(other.iter().rev().take(2))
}
