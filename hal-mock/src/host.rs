//! A machine's file system: device nodes (as plain files), sysfs, procfs and the driver's files.

use std::collections::BTreeSet;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use npu_hal::ascend::switches;

use crate::fabric::PortState;
use crate::link_files;
use crate::spec::{Family, Spec};
use crate::state::{Presence, State};

pub const LIBRARY_DIR: &str = "usr/local/Ascend/driver/lib64/driver";
/// The name of a symlink in the library's directory. The library and `hccn_tool` follow it to find
/// the machine's directory.
pub const MACHINE_LINK: &str = "machine";
const VNPU_NODE: &str = "vdavinci";
const TOOL: &str = "usr/local/Ascend/driver/tools/hccn_tool";
/// The mainboards with UBoE. On all others, one Ethernet port has no cable.
const BOARDS_WITH_UBOE: [u32; 3] = [0x23, 0x25, 0x27];

/// The root of the simulated host's file system, for the machine in `dir`.
pub fn root_of(dir: &Path) -> PathBuf {
    dir.join("host")
}

pub fn write_file(path: &Path, contents: &str) -> Result<()> {
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        fs::write(path, contents)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Writes the files that never change.
pub fn write_static_files(dir: &Path, spec: &Spec) -> Result<()> {
    let root = root_of(dir);
    let put = |path: &str, contents: &str| write_file(&root.join(path), contents);
    let control: &[&str] = match spec.family {
        Family::A950 => &["davinci_manager", "hisi_hdc", "uburma/udma0", "ummu/tid"],
        _ => &["davinci_manager", "hisi_hdc", "devmm_svm"],
    };
    for name in control {
        put(&format!("dev/{name}"), "")?;
    }
    for chip in &spec.chips {
        let Some(bus) = chip.pci_bus else { continue };
        link_files::create_pci_directory(&root, bus)?;
        let node = chip.numa_node.map_or(-1, i32::from);
        put(&format!("sys/bus/pci/devices/0000:{bus:02x}:00.0/numa_node"), &format!("{node}\n"))?;
    }
    put("usr/local/Ascend/driver/version.info", &format!("Version={}\n", spec.driver_version))?;
    put("etc/ascend_install.info", "Driver_Install_Path_Param=/usr/local/Ascend\n")?;
    if matches!(spec.family, Family::A910b | Family::A3) {
        put("etc/custom_process.cfg", "")?;
    }
    if spec.roce {
        let lines = spec
            .chips
            .iter()
            .map(|chip| format!("address_{}={}\n", chip.physical, Ipv4Addr::from(chip.address())));
        put("etc/hccn.conf", &lines.collect::<String>())?;
    }
    if spec.has_network_ports() {
        write_file(&dir.join("chips"), &chips_for_tool(spec))?;
        put(TOOL, include_str!("hccn_tool.sh"))?;
        fs::set_permissions(root.join(TOOL), fs::Permissions::from_mode(0o755))?;
    }
    fs::create_dir_all(root.join(LIBRARY_DIR))?;
    if spec.family == Family::A3 {
        // The mock's one library file also exports the switch library's functions.
        symlink("libdcmi.so", root.join(LIBRARY_DIR).join(switches::LIBRARY))?;
    }
    Ok(symlink(dir, root.join(LIBRARY_DIR).join(MACHINE_LINK))?)
}

/// For `hccn_tool`: each chip's logical id, physical id and address.
fn chips_for_tool(spec: &Spec) -> String {
    let lines = spec.chips.iter().enumerate().map(|(index, chip)| {
        format!("{} {} {}\n", spec.logical(index), chip.physical, Ipv4Addr::from(chip.address()))
    });
    lines.collect()
}

/// Updates the files that depend on the machine's state.
pub fn sync_with_state(dir: &Path, spec: &Spec, state: &State) -> Result<()> {
    let root = root_of(dir);
    let set_file_exists = |path: &Path, wanted: bool| match (wanted, path.exists()) {
        (true, false) => write_file(path, ""),
        (false, true) => Ok(fs::remove_file(path)?),
        _ => Ok(()),
    };
    write_port_states(dir, spec, state)?;
    let boot_id = root.join("proc/sys/kernel/random/boot_id");
    let boot = format!("boot-{}\n", state.boots);
    if fs::read_to_string(&boot_id).ok().as_ref() != Some(&boot) {
        write_file(&boot_id, &boot)?;
    }
    for (index, chip) in spec.chips.iter().enumerate() {
        let Some(current) = state.chips.get(&chip.physical.into()) else { continue };
        let node = root.join(format!("dev/davinci{}", spec.node_number(index)));
        set_file_exists(&node, current.presence != Presence::Unlisted)?;
        set_file_exists(&dir.join(format!("link-down/{}", chip.physical)), current.link_down)?;
        for pid in current.processes.iter().map(|process| process.pid) {
            let stat = root.join(format!("proc/{pid}/stat"));
            if !stat.exists() {
                write_file(&stat, &format!("{pid} (a job) S 1 1 1 0 -1 0 0 0 0 0 700 50\n"))?;
            }
        }
    }
    let vnpus = state.chips.values().flat_map(|chip| chip.vnpus.keys());
    let names = vnpus.map(|number| format!("{VNPU_NODE}{number}")).collect();
    sync_vnpu_nodes(&root.join("dev"), &names, |_| true, |path| write_file(path, ""))?;
    let Some(dev_dir) = &state.dev_folder else { return Ok(()) };
    // The mock's nodes use the device numbers of /dev/zero, which no real vNPU has.
    let zero = makedev(1, 5);
    let is_mock_node =
        |file: &fs::Metadata| file.file_type().is_char_device() && file.rdev() == zero;
    sync_vnpu_nodes(dev_dir, &names, is_mock_node, |path| {
        mknod(path, SFlag::S_IFCHR, Mode::empty(), zero)?;
        Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o666))?)
    })
    .with_context(|| format!("cannot keep device nodes in {}", dev_dir.display()))
}

fn sync_vnpu_nodes(
    dev_dir: &Path,
    names: &BTreeSet<String>,
    is_mock_node: impl Fn(&fs::Metadata) -> bool,
    create: impl Fn(&Path) -> Result<()>,
) -> Result<()> {
    for entry in fs::read_dir(dev_dir)?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(VNPU_NODE) && !names.contains(&name) && is_mock_node(&entry.metadata()?)
        {
            fs::remove_file(entry.path())?;
        }
    }
    for name in names {
        let path = dev_dir.join(name);
        if !path.exists() {
            create(&path)?;
        }
    }
    Ok(())
}

/// For `hccn_tool`: a line for each port that is not up, by logical id.
fn write_port_states(dir: &Path, spec: &Spec, state: &State) -> Result<()> {
    if spec.family != Family::A950 {
        return Ok(());
    }
    let mut lines = String::new();
    for (index, chip) in spec.chips.iter().enumerate() {
        let mut ports = state.fabric.ports.get(&chip.physical.into()).cloned().unwrap_or_default();
        if !spec.mainboard_id.is_some_and(|id| BOARDS_WITH_UBOE.contains(&id)) {
            ports.entry("0/5".to_owned()).or_insert(PortState::Unused);
        }
        for (port, current) in ports.into_iter().filter(|(_, current)| *current != PortState::Up) {
            lines += &format!("{} {port} {current:?}\n", spec.logical(index));
        }
    }
    let staged = dir.join("ports.new");
    write_file(&staged, &lines)?;
    Ok(fs::rename(staged, dir.join("ports"))?)
}
