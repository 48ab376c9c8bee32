//! A spec, and its file. It is built from [`Access`] alone, and so suits any backend's devices.
#![expect(clippy::disallowed_methods, reason = "the agent calls these on the keeper's worker")]

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use npu_agent_engine::atomic_file;
use npu_hal::{Access, Device};
use serde::Serialize;

/// The first version with `hostPath`. A runtime ignores a spec that is newer than it knows.
const VERSION: &str = "0.5.0";
/// The first version that allows a dot in a kind's name.
const VERSION_WITH_DOTS: &str = "0.6.0";
/// The name that stands for every chip that answers.
pub const ALL: &str = "all";
/// `cleanup` removes the files whose names begin with this.
const FILE_PREFIX: &str = "npu-agent";

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    cdi_version: &'static str,
    kind: String,
    devices: Vec<Entry>,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    name: String,
    container_edits: Edits,
}

/// Each entry has all of its own edits, and the spec has no common ones. So the stored description
/// of a lost chip cannot break a container that uses other chips.
#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Edits {
    device_nodes: Vec<Node>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    mounts: Vec<Mount>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    env: Vec<String>,
}

/// A device node. Its major and minor numbers are left out, since they can change at a boot. Its
/// owner is left out too, which makes the runtime give the node to the container's user. That user
/// then needs neither root nor the driver's group.
#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    path: PathBuf,
    host_path: PathBuf,
    permissions: &'static str,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    host_path: PathBuf,
    container_path: PathBuf,
    options: [&'static str; 4],
}

/// What a runtime is asked for, such as `huawei.com/Ascend910=Ascend910-3`.
pub fn qualified_name(kind: &str, name: &str) -> String {
    format!("{kind}={name}")
}

impl Entry {
    /// The entry gives everything in `accesses`, sorted and without repeats.
    fn new(name: &str, accesses: &[&Access], driver_mounts: bool) -> Self {
        let mut host_paths = BTreeMap::new();
        let mut files = BTreeSet::new();
        let mut variables = BTreeMap::new();
        for access in accesses {
            host_paths.extend(access.nodes.iter().map(|node| (&node.container, &node.host)));
            variables.extend(&access.env);
            if driver_mounts {
                files.extend(&access.files);
            }
        }
        let node = |(path, host_path): (&PathBuf, &PathBuf)| Node {
            path: path.clone(),
            host_path: host_path.clone(),
            permissions: "rw",
        };
        let mount = |file: &PathBuf| Mount {
            host_path: file.clone(),
            container_path: file.clone(),
            options: ["rbind", "ro", "nosuid", "nodev"],
        };
        let container_edits = Edits {
            device_nodes: host_paths.into_iter().map(node).collect(),
            mounts: files.into_iter().map(mount).collect(),
            env: variables.into_iter().map(|(name, value)| format!("{name}={value}")).collect(),
        };
        Self { name: name.to_owned(), container_edits }
    }
}

impl Spec {
    /// A spec without devices.
    pub(crate) fn new(kind: &str) -> Self {
        let has_dot = kind.rsplit('/').next().is_some_and(|name| name.contains('.'));
        let cdi_version = if has_dot { VERSION_WITH_DOTS } else { VERSION };
        Self { cdi_version, kind: kind.to_owned(), devices: Vec::new() }
    }

    /// One spec for each resource. Each chip comes with whether it belongs in [`ALL`]. A chip that
    /// does not answer must stay out, since a missing node keeps a container from starting.
    pub fn of_chips<'a>(
        chips: impl IntoIterator<Item = (&'a Device, bool)>,
        driver_mounts: bool,
    ) -> Vec<Self> {
        let mut by_resource = BTreeMap::<&str, Vec<_>>::new();
        for (device, in_all) in chips {
            by_resource.entry(&device.resource).or_default().push((device, in_all));
        }
        let mut specs = Vec::new();
        for (resource, chips) in by_resource {
            let mut spec = Self::new(resource);
            let mut all = Vec::new();
            for (device, in_all) in chips {
                spec.add(&device.id.0, &device.access, driver_mounts);
                if in_all {
                    all.push(&device.access);
                }
            }
            // One empty entry would make the runtime reject the whole spec.
            if !all.is_empty() {
                spec.devices.push(Entry::new(ALL, &all, driver_mounts));
            }
            specs.push(spec);
        }
        specs
    }

    pub(crate) fn add(&mut self, name: &str, access: &Access, driver_mounts: bool) {
        self.devices.push(Entry::new(name, &[access], driver_mounts));
    }

    pub fn kind(&self) -> &str {
        &self.kind
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.devices.iter().map(|entry| entry.name.as_str())
    }

    /// Where the spec of a whole resource lives.
    pub fn path_in(&self, directory: &Path) -> PathBuf {
        directory.join(format!("{FILE_PREFIX}-{}.json", self.kind.replace('/', "-")))
    }

    pub fn json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    /// Whether the file at `path` has exactly this spec.
    pub(crate) fn is_at(&self, path: &Path) -> bool {
        self.json().is_ok_and(|json| fs::read(path).is_ok_and(|found| found == json.as_bytes()))
    }

    /// A runtime sees the old file or the new one, never a part. An equal file is left alone.
    pub fn write(&self, path: &Path) -> Result<()> {
        if self.is_at(path) {
            return Ok(());
        }
        replace(path, &self.json()?)
            .with_context(|| format!("cannot write the CDI spec {}", path.display()))
    }
}

/// Runtimes read only `.json` and `.yaml` files, so they ignore the temporary file.
fn replace(path: &Path, contents: &str) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    atomic_file::replace(path, contents.as_bytes(), 0o644, FILE_PREFIX)
}
