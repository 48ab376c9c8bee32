//! A machine's file system: device nodes (as plain files), sysfs, procfs and the driver's files.

use std::collections::BTreeSet;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use crate::spec::Family;
use crate::{Machine, Presence, Spec, State};

pub const LIBRARY_FOLDER: &str = "usr/local/Ascend/driver/lib64/driver";
/// The library and the tool look for their machine under this name, in the library's folder.
pub const BESIDE_LIBRARY: &str = "machine";
const VNPU_NODE: &str = "vdavinci";
const TOOL: &str = "usr/local/Ascend/driver/tools/hccn_tool";

pub fn write_file(path: &Path, contents: &str) -> Result<()> {
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        fs::write(path, contents)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// The files that never change.
pub fn lay_out(machine: &Machine) -> Result<()> {
    let (root, spec) = (machine.host_root(), machine.spec());
    let put = |path: &str, contents: &str| write_file(&root.join(path), contents);
    let control: &[&str] = match spec.family {
        Family::A950 => &["davinci_manager", "hisi_hdc", "uburma/udma0", "ummu/tid"],
        _ => &["davinci_manager", "hisi_hdc", "devmm_svm"],
    };
    control.iter().try_for_each(|name| put(&format!("dev/{name}"), ""))?;
    for chip in &spec.chips {
        let Some(bus) = chip.pci_bus else { continue };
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
            .map(|it| format!("address_{}={}\n", it.physical, Ipv4Addr::from(it.address())));
        put("etc/hccn.conf", &lines.collect::<String>())?;
    }
    if spec.roce || spec.family == Family::A950 {
        write_file(&machine.dir().join("chips"), &chips_for_tool(spec))?;
        put(TOOL, include_str!("hccn_tool.sh"))?;
        fs::set_permissions(root.join(TOOL), fs::Permissions::from_mode(0o755))?;
    }
    fs::create_dir_all(root.join(LIBRARY_FOLDER))?;
    crate::fabric::lay_out(machine)?;
    Ok(symlink(machine.dir(), root.join(LIBRARY_FOLDER).join(BESIDE_LIBRARY))?)
}

/// For `hccn_tool`: each chip's logical id, physical id and address.
fn chips_for_tool(spec: &Spec) -> String {
    let lines = spec.chips.iter().enumerate().map(|(index, chip)| {
        format!("{} {} {}\n", spec.logical(index), chip.physical, Ipv4Addr::from(chip.address()))
    });
    lines.collect()
}

/// The files that follow the machine's state.
pub fn reflect(machine: &Machine, state: &State) -> Result<()> {
    let (root, spec) = (machine.host_root(), machine.spec());
    let flag = |path: &Path, wanted: bool| match (wanted, path.exists()) {
        (true, false) => write_file(path, ""),
        (false, true) => Ok(fs::remove_file(path)?),
        _ => Ok(()),
    };
    crate::fabric::reflect(machine, state)?;
    let boot_id = root.join("proc/sys/kernel/random/boot_id");
    let boot = format!("boot-{}\n", state.boots);
    if fs::read_to_string(&boot_id).ok().as_ref() != Some(&boot) {
        write_file(&boot_id, &boot)?;
    }
    for (index, chip) in spec.chips.iter().enumerate() {
        let Some(now) = state.chips.get(&chip.physical.into()) else { continue };
        let node = root.join(format!("dev/davinci{}", spec.node_number(index)));
        flag(&node, now.presence != Presence::Unlisted)?;
        flag(&machine.dir().join(format!("link-down/{}", chip.physical)), now.link_down)?;
        for pid in now.processes.iter().map(|process| process.pid) {
            let stat = root.join(format!("proc/{pid}/stat"));
            if !stat.exists() {
                write_file(&stat, &format!("{pid} (a job) S 1 1 1 0 -1 0 0 0 0 0 700 50\n"))?;
            }
        }
    }
    let vnpus = state.chips.values().flat_map(|chip| chip.vnpus.keys());
    let names = vnpus.map(|number| format!("{VNPU_NODE}{number}")).collect();
    keep_vnpu_nodes(&root.join("dev"), &names, |_| true, |path| write_file(path, ""))?;
    let Some(folder) = &state.dev_folder else { return Ok(()) };
    // These numbers are /dev/zero's, which no real vNPU has.
    let zero = makedev(1, 5);
    let ours = |file: &fs::Metadata| file.file_type().is_char_device() && file.rdev() == zero;
    keep_vnpu_nodes(folder, &names, ours, |path| {
        mknod(path, SFlag::S_IFCHR, Mode::empty(), zero)?;
        Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o666))?)
    })
    .with_context(|| format!("cannot keep device nodes in {}", folder.display()))
}

fn keep_vnpu_nodes(
    folder: &Path,
    names: &BTreeSet<String>,
    ours: impl Fn(&fs::Metadata) -> bool,
    make: impl Fn(&Path) -> Result<()>,
) -> Result<()> {
    for entry in fs::read_dir(folder)?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(VNPU_NODE) && !names.contains(&name) && ours(&entry.metadata()?) {
            fs::remove_file(entry.path())?;
        }
    }
    let paths = names.iter().map(|name| folder.join(name));
    paths.filter(|path| !path.exists()).try_for_each(|path| make(&path))
}
