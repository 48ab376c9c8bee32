//! The driver's files and device nodes on the host, and which of them a container needs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::binding::Generation;
use super::host_files::HostFiles;
use crate::{Access, DeviceNode, Host, PhysicalId, RuntimeHook};

const LIBRARY_DIRECTORIES: [&str; 4] = [
    "/usr/local/Ascend/driver/lib64",
    "/usr/local/Ascend/driver/lib64/common",
    "/usr/local/Ascend/driver/lib64/driver",
    // The driver's own OpenSSL, for hccn_tool.
    "/usr/local/Ascend/driver/lib64/inner",
];
const LIBRARIES: [&str; 3] = [
    "/usr/local/Ascend/driver/lib64/driver/libdcmi.so",
    "/usr/local/dcmi/libdcmi.so",
    "/usr/lib64/libdcmi.so",
];
const MANAGER: &str = "/dev/davinci_manager";
const CHIP_NODE: &str = "/dev/davinci";
const PARTITION_NODE: &str = "/dev/vdavinci";
const RUNTIME_OPTIONS: &str = "ASCEND_RUNTIME_OPTIONS";

/// The paths that exist under the host's root, followed by all the paths under this process's root.
fn on_host_then_here(host: &Host, paths: &[&str]) -> Vec<PathBuf> {
    let mut found: Vec<_> = paths.iter().filter_map(|path| host.locate(path)).collect();
    let here: Vec<_> =
        paths.iter().map(PathBuf::from).filter(|path| !found.contains(path)).collect();
    found.extend(here);
    found
}

pub fn library_candidates(host: &Host) -> Vec<PathBuf> {
    on_host_then_here(host, &LIBRARIES)
}

/// What `LD_LIBRARY_PATH` must hold, from the start of the process, for the library to find its
/// own dependencies.
pub fn library_folders(host: &Host) -> Vec<PathBuf> {
    on_host_then_here(host, &LIBRARY_DIRECTORIES)
}

/// Huawei's other PCI devices, which every Kunpeng server has, share the vendor id and even the
/// accelerator class. Only Ascend chips have device ids from 0xd000.
pub fn has_hardware(host: &Host) -> bool {
    let begins = |path: PathBuf, with| host.read(path).is_some_and(|id| id.starts_with(with));
    let is_ascend =
        |at: &PathBuf| begins(at.join("vendor"), "0x19e5") && begins(at.join("device"), "0xd");
    host.entries("/dev").iter().any(|path| path.to_string_lossy().starts_with(CHIP_NODE))
        || host.entries("/sys/bus/pci/devices").iter().any(is_ascend)
}

/// Whether Ascend Docker Runtime started this process's container, judged as its vendor does.
pub fn runtime_detected() -> bool {
    std::env::var_os("ASCEND_DOCKER_RUNTIME").is_some_and(|value| value == "True")
}

/// Whether the host has a chip's device node, and none for any of these partitions.
pub fn shows_whole(host: &Host, chip: PhysicalId, mut partitions: Range<u32>) -> bool {
    host.has(format!("{CHIP_NODE}{chip}"))
        && !partitions.any(|number| host.has(format!("{PARTITION_NODE}{number}")))
}

/// A snapshot of the driver's installation on the host.
#[derive(PartialEq)]
pub struct Installation {
    chip_nodes: Vec<PathBuf>,
    control_nodes: Vec<PathBuf>,
    files: HostFiles,
    /// The loaded file's inode and modification time.
    library: Option<(u64, i64)>,
}

impl Installation {
    pub fn survey(host: &Host, library: Option<&Path>) -> Self {
        let present = |paths: &[&str]| -> Vec<PathBuf> {
            paths.iter().filter(|path| host.has(path)).map(PathBuf::from).collect()
        };
        let mut chip_nodes = host.entries("/dev");
        chip_nodes.retain(|path| path.to_string_lossy().starts_with(CHIP_NODE));
        let mut control_nodes = vec![PathBuf::from(MANAGER)];
        control_nodes.extend(present(&["/dev/hisi_hdc", "/dev/devmm_svm", "/dev/dvpp_cmdlist"]));
        control_nodes.extend(["/dev/uburma", "/dev/ummu"].iter().flat_map(|dir| host.entries(dir)));
        let library = library.and_then(|path| path.metadata().ok());
        Self {
            chip_nodes,
            control_nodes,
            files: HostFiles::survey(host),
            library: library.map(|file| (file.ino(), file.mtime())),
        }
    }

    pub fn difference(&self, later: &Self) -> Option<&'static str> {
        if self.library != later.library {
            Some("the driver library was replaced")
        } else if self.files != later.files {
            Some("driver files came or went")
        } else {
            (self != later).then_some("device nodes came or went")
        }
    }

    /// In its container, a partition looks like a chip.
    pub fn partition_access(&self, number: u32) -> Access {
        let mut access = self.access(Generation::Cards, number, None);
        if let Some(own) = access.nodes.last_mut() {
            own.host = format!("{PARTITION_NODE}{number}").into();
        }
        if let Some(runtime) = &mut access.runtime {
            runtime.env.insert(RUNTIME_OPTIONS.to_owned(), "VIRTUAL".to_owned());
        }
        access
    }

    /// `number` is the chip's in `/dev`.
    pub fn access(&self, generation: Generation, number: u32, topology: Option<&str>) -> Access {
        let unused = |path: &Path| {
            generation == Generation::Flat
                && (path.ends_with("devmm_svm") || path.ends_with("dvpp_cmdlist"))
        };
        let control = self.control_nodes.iter().filter(|path| !unused(path)).cloned();
        let nodes = control.chain([PathBuf::from(format!("{CHIP_NODE}{number}"))]);
        let topology = topology.map(|stem| {
            let file = format!("/usr/local/Ascend/driver/topo/950/atlas_{stem}.json");
            ("HCCL_TOPO_FILE_PATH".to_owned(), file)
        });
        Access {
            nodes: nodes.map(|host| DeviceNode { container: host.clone(), host }).collect(),
            files: self.files.for_container(generation),
            env: topology.into_iter().collect(),
            runtime: Some(RuntimeHook {
                list_variable: "ASCEND_VISIBLE_DEVICES".to_owned(),
                number,
                env: BTreeMap::from([(RUNTIME_OPTIONS.to_owned(), String::new())]),
            }),
        }
    }
}
