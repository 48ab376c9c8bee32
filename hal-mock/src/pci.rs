//! A simulated PCI bus: the sysfs directories and device nodes of FPGA cards, under a host's root.

use std::fs;
use std::io::Result;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use npu_hal::PcieError;

const CONFIG_BYTES: usize = 64;

pub struct PciBus {
    root: PathBuf,
}

/// A device on a [`PciBus`].
pub struct PciCard {
    root: PathBuf,
    address: String,
}

/// Writes atomically: as in sysfs, a reader sees either the old contents or the new.
fn put(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let staged = path.with_extension("staged");
    fs::write(&staged, contents)?;
    fs::rename(staged, path)
}

impl PciBus {
    /// `root` is the agent's `host-root`. Cards that are there already stay.
    pub fn new(root: impl Into<PathBuf>) -> Result<Self> {
        let root = root.into();
        fs::create_dir_all(root.join("sys/bus/pci/devices"))?;
        Ok(Self { root })
    }

    pub fn card(&self, address: &str) -> PciCard {
        PciCard { root: self.root.clone(), address: address.to_owned() }
    }

    /// Adds a healthy card on NUMA node 0 with a link of 8 GT/s and 16 lanes, and no driver yet.
    /// `ids` are its vendor, device, subsystem vendor and subsystem device.
    pub fn plug(&self, address: &str, ids: [u16; 4]) -> Result<PciCard> {
        let card = self.card(address);
        let names = ["vendor", "device", "subsystem_vendor", "subsystem_device"];
        for (name, id) in names.into_iter().zip(ids) {
            card.set(name, &format!("{id:#06x}"))?;
        }
        for (name, value) in [
            ("numa_node", "0"),
            ("current_link_speed", "8.0 GT/s PCIe"),
            ("max_link_speed", "8.0 GT/s PCIe"),
            ("current_link_width", "16"),
            ("max_link_width", "16"),
        ] {
            card.set(name, value)?;
        }
        for class in [PcieError::Correctable, PcieError::NonFatal, PcieError::Fatal] {
            card.set_errors(class, 0)?;
        }
        card.set_silent(false)?;
        symlink("../../../bus/pci", card.folder().join("subsystem"))?;
        symlink(format!("../../../devices/pci0000:00/{address}"), card.link())?;
        Ok(card)
    }
}

impl PciCard {
    pub fn folder(&self) -> PathBuf {
        self.root.join("sys/devices/pci0000:00").join(&self.address)
    }

    fn link(&self) -> PathBuf {
        self.root.join("sys/bus/pci/devices").join(&self.address)
    }

    /// Writes any attribute, such as `numa_node`.
    pub fn set(&self, attribute: &str, value: &str) -> Result<()> {
        put(&self.folder().join(attribute), format!("{value}\n"))
    }

    /// Binds a driver, which creates `/dev/dri/renderD<minor>` and sensors that read 45 °C, 32.5 W
    /// and 0.85 V.
    pub fn bind(&self, driver: &str, minor: u32) -> Result<()> {
        let node = format!("dri/renderD{minor}");
        put(&self.root.join("dev").join(&node), "")?;
        let uevent = format!("MAJOR=226\nMINOR={minor}\nDEVNAME={node}\nDEVTYPE=drm_minor");
        self.set(&format!("drm/renderD{minor}/uevent"), &uevent)?;
        for (name, value) in [
            ("temp1_input", "38000"),
            ("temp2_input", "45000"),
            ("power1_input", "32500000"),
            ("in0_label", "12V PEX"),
            ("in0_input", "12100"),
            ("in9_label", "VCC INT"),
            ("in9_input", "850"),
        ] {
            self.set(&format!("hwmon/hwmon0/{name}"), value)?;
        }
        fs::create_dir_all(self.root.join("sys/bus/pci/drivers").join(driver))?;
        symlink(format!("../../../bus/pci/drivers/{driver}"), self.folder().join("driver"))
    }

    pub fn unbind(&self) -> Result<()> {
        fs::remove_file(self.folder().join("driver"))?;
        for node in fs::read_dir(self.folder().join("drm"))? {
            fs::remove_file(self.root.join("dev/dri").join(node?.file_name()))?;
        }
        fs::remove_dir_all(self.folder().join("drm"))?;
        fs::remove_dir_all(self.folder().join("hwmon"))
    }

    pub fn set_errors(&self, class: PcieError, count: u64) -> Result<()> {
        let (file, kind, total) = match class {
            PcieError::Correctable => ("aer_dev_correctable", "BadTLP", "COR"),
            PcieError::NonFatal => ("aer_dev_nonfatal", "CmpltTO", "NONFATAL"),
            PcieError::Fatal => ("aer_dev_fatal", "DLP", "FATAL"),
        };
        self.set(file, &format!("Undefined 0\n{kind} {count}\nTOTAL_ERR_{total} {count}"))
    }

    /// A silent card keeps its sysfs directory, but its configuration space reads as all ones.
    pub fn set_silent(&self, silent: bool) -> Result<()> {
        put(&self.folder().join("config"), [if silent { 0xFF } else { 0 }; CONFIG_BYTES])
    }

    pub fn unplug(&self) -> Result<()> {
        fs::remove_file(self.link())?;
        if self.folder().join("driver").is_symlink() {
            self.unbind()?;
        }
        fs::remove_dir_all(self.folder())
    }
}
