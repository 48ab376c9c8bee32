//! A spec, and its file. It is built from [`Access`] alone, and so suits any backend's devices.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use npu_hal::{Access, Device};
use serde::Serialize;

/// The first with `hostPath`. A runtime ignores a spec that is newer than it knows.
const VERSION: &str = "0.5.0";
/// The first that allows a dot in a kind's name.
const VERSION_WITH_DOTS: &str = "0.6.0";
/// The name that stands for every chip that answers.
pub const ALL: &str = "all";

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

/// Each entry is whole in itself, so what is remembered of a lost chip cannot spoil the others.
#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Edits {
    device_nodes: Vec<Node>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    mounts: Vec<Mount>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    env: Vec<String>,
}

/// It has no device numbers, which can change at a boot. It has no owner either: the runtime then
/// gives the node to the container's user, who so needs neither root nor the driver's group.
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

impl Edits {
    fn new(parts: &[&Access], mounts: bool) -> Self {
        let nodes = parts.iter().flat_map(|it| &it.nodes).map(|it| (&it.container, &it.host));
        let files = parts.iter().flat_map(|it| &it.files).filter(|_| mounts);
        let env = BTreeMap::from_iter(parts.iter().flat_map(|it| &it.env));
        let node = |(path, host): (&PathBuf, &PathBuf)| Node {
            path: path.clone(),
            host_path: host.clone(),
            permissions: "rw",
        };
        let mount = |file: &PathBuf| Mount {
            host_path: file.clone(),
            container_path: file.clone(),
            options: ["rbind", "ro", "nosuid", "nodev"],
        };
        Self {
            device_nodes: BTreeMap::from_iter(nodes).into_iter().map(node).collect(),
            mounts: BTreeSet::from_iter(files).into_iter().map(mount).collect(),
            env: env.into_iter().map(|(name, value)| format!("{name}={value}")).collect(),
        }
    }
}

impl Spec {
    /// Each name stands for all of its parts.
    pub fn new<'a>(
        kind: &str,
        entries: impl IntoIterator<Item = (&'a str, Vec<&'a Access>)>,
        mounts: bool,
    ) -> Self {
        // One empty entry would make the runtime reject the whole spec.
        let entries = entries.into_iter().filter(|(_, parts)| !parts.is_empty());
        let entry = |(name, parts): (&str, Vec<_>)| Entry {
            name: name.to_owned(),
            container_edits: Edits::new(&parts, mounts),
        };
        let dotted = kind.rsplit('/').next().is_some_and(|name| name.contains('.'));
        let cdi_version = if dotted { VERSION_WITH_DOTS } else { VERSION };
        Self { cdi_version, kind: kind.to_owned(), devices: entries.map(entry).collect() }
    }

    /// One spec for each resource, from each chip and whether it answers. One that does not stays
    /// out of [`ALL`], since a missing node would keep the container from starting.
    pub fn of_chips<'a>(
        chips: impl IntoIterator<Item = (&'a Device, bool)>,
        mounts: bool,
    ) -> Vec<Self> {
        let mut resources = BTreeMap::<&str, Vec<_>>::new();
        for (device, answers) in chips {
            resources.entry(&device.resource).or_default().push((device, answers));
        }
        let spec = |(resource, chips): (&str, Vec<(&Device, bool)>)| {
            let each = chips.iter().map(|(it, _)| (it.id.0.as_str(), vec![&it.access]));
            let all = chips.iter().filter(|(_, answers)| *answers).map(|(it, _)| &it.access);
            Self::new(resource, each.chain([(ALL, all.collect())]), mounts)
        };
        resources.into_iter().map(spec).collect()
    }

    pub fn add(&mut self, name: &str, access: &Access, mounts: bool) {
        self.devices
            .push(Entry { name: name.to_owned(), container_edits: Edits::new(&[access], mounts) });
    }

    pub fn kind(&self) -> &str {
        &self.kind
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.devices.iter().map(|entry| entry.name.as_str())
    }

    /// Where the spec of a whole resource lives.
    pub fn path_in(&self, dir: &Path) -> PathBuf {
        dir.join(format!("npu-agent-{}.json", self.kind.replace('/', "-")))
    }

    pub fn json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    pub fn is_at(&self, path: &Path) -> bool {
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

/// The error does not name the staged file, so that the same failure always reads the same.
fn replace(path: &Path, contents: &str) -> io::Result<()> {
    let dir = path.parent().unwrap_or(path);
    fs::create_dir_all(dir)?;
    // Runtimes read only `.json` and `.yaml`.
    let staged = tempfile::Builder::new().prefix("npu-agent").suffix(".new").tempfile_in(dir);
    let staged = staged.map_err(|error| error.kind())?;
    let mut file = staged.as_file();
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.write_all(contents.as_bytes())?;
    file.sync_all()?;
    Ok(staged.persist(path).map(drop)?)
}
