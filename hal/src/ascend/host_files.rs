//! Which of the host's files a container needs along with its chips.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::binding::Generation;
use crate::Host;

/// Describes the chips' UnifiedBus addresses to HCCL, the library for jobs on several chips.
pub const ROOT_INFO: &str = "/etc/hccl_rootinfo.json";

/// Ascend Docker Runtime mounts these too: its `base.list`, and two that its hook adds.
const IN_RUNTIME_LISTS: [&str; 7] = [
    "/usr/local/Ascend/driver/lib64",
    "/usr/local/Ascend/driver/include",
    "/usr/local/Ascend/driver/topo",
    "/usr/local/dcmi",
    "/usr/local/bin/npu-smi",
    "/var/queue_schedule",
    ROOT_INFO,
];
const OTHERS: [&str; 5] = [
    "/usr/local/Ascend/driver/version.info",
    "/usr/local/Ascend/driver/tools/hccn_tool",
    "/usr/local/sbin/npu-smi",
    "/etc/ascend_install.info",
    "/etc/hccn.conf",
];

// UMDK, the operating system's package for UnifiedBus, as the runtime's `ub_driver.list` names it.
const SYSTEM_LIBRARIES: &str = "/usr/lib64";
const UMDK_LIBRARY_PREFIXES: [&str; 3] = ["liburma", "libummu", "libnl"];
const UMDK_PROVIDERS: &str = "urma";
const UMDK_TOOLS: [&str; 3] =
    ["/usr/bin/urma_admin", "/usr/bin/urma_perftest", "/usr/bin/urma_ping"];

fn is_umdk_library(name: &str) -> bool {
    name == UMDK_PROVIDERS || UMDK_LIBRARY_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// The host paths of UMDK's libraries, which the driver links on a UnifiedBus machine.
/// Most hosts have a `libnl`, so there are none unless `liburma` is among them.
pub fn umdk_libraries(host: &Host) -> Vec<PathBuf> {
    let entries = host.locate(SYSTEM_LIBRARIES).and_then(|path| fs::read_dir(path).ok());
    let names = entries.into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut names: Vec<_> = names
        .filter_map(|name| name.into_string().ok())
        .filter(|name| is_umdk_library(name))
        .collect();
    if !names.iter().any(|name| name.starts_with("liburma")) {
        return Vec::new();
    }
    names.sort();
    let paths = names.iter().map(|name| Path::new(SYSTEM_LIBRARIES).join(name));
    paths.filter(|path| host.has(path)).collect()
}

/// Whether Ascend Docker Runtime, as it is installed by default, mounts this file itself.
pub fn is_mounted_by_runtime(path: &Path) -> bool {
    let library = path.strip_prefix(SYSTEM_LIBRARIES).ok().and_then(Path::to_str);
    library.is_some_and(is_umdk_library)
        || IN_RUNTIME_LISTS.iter().chain(&UMDK_TOOLS).any(|listed| path == Path::new(listed))
}

/// Why the host's [`ROOT_INFO`] would fail every job on several 950 chips, if it would.
pub fn root_info_problem(host: &Host) -> Option<&'static str> {
    if !host.locate(ROOT_INFO)?.is_file() {
        return Some("is not a regular file");
    }
    let text = host.read(ROOT_INFO)?;
    let document: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).ok()?;
    let version = document.get("version")?;
    (version == "1.0" || version.as_f64() == Some(1.0)).then_some("is of version 1.0")
}

/// A snapshot of the files that the host has.
#[derive(PartialEq)]
pub(super) struct HostFiles {
    driver: Vec<PathBuf>,
    umdk: Vec<PathBuf>,
    root_info_suits_950: bool,
}

impl HostFiles {
    pub(super) fn survey(host: &Host) -> Self {
        let present = |paths: &[&str]| -> Vec<PathBuf> {
            paths.iter().filter(|path| host.has(path)).map(PathBuf::from).collect()
        };
        let mut umdk = umdk_libraries(host);
        umdk.extend(present(&UMDK_TOOLS));
        Self {
            driver: [present(&IN_RUNTIME_LISTS), present(&OTHERS)].concat(),
            umdk,
            root_info_suits_950: root_info_problem(host).is_none(),
        }
    }

    pub(super) fn for_container(&self, generation: Generation) -> Vec<PathBuf> {
        let mut files = self.driver.clone();
        if generation == Generation::Flat {
            files.retain(|path| self.root_info_suits_950 || path != Path::new(ROOT_INFO));
            files.extend_from_slice(&self.umdk);
        }
        files
    }
}
