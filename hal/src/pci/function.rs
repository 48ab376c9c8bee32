//! One PCI function's directory in sysfs.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::rule::Ids;
use crate::{Error, ErrorKind, Host, PcieError, PhysicalId};

pub const DEVICES: &str = "/sys/bus/pci/devices";

pub struct Function {
    /// The directory's path as this process sees it.
    pub directory: PathBuf,
}

/// A number derived from the PCI address alone, so that adding or removing another device cannot
/// change it. It starts above the numbers that drivers give their chips. An address in a domain
/// above `ffff` gets no number, since those domains hold only disks.
pub fn number(address: &str) -> Option<PhysicalId> {
    let parts =
        address.split([':', '.']).map(|part| u16::from_str_radix(part, 16).ok().map(u32::from));
    match parts.collect::<Option<Vec<_>>>()?[..] {
        [domain, bus @ 0..256, slot @ 0..32, function @ 0..8] => {
            Some(PhysicalId((domain + 1) << 16 | bus << 8 | slot << 3 | function))
        }
        _ => None,
    }
}

/// The names in a directory, sorted.
pub fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

impl Function {
    pub fn at(host: &Host, address: &str) -> Option<Self> {
        host.locate(Path::new(DEVICES).join(address)).map(|directory| Self { directory })
    }

    /// `None` if the kernel or the device has no such attribute.
    pub fn attribute(&self, name: &str) -> Result<Option<String>, Error> {
        match fs::read(self.directory.join(name)) {
            Ok(bytes) => {
                let text = String::from_utf8_lossy(&bytes).replace(char::is_control, " ");
                Ok(Some(text.trim().to_owned()))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::new(ErrorKind::Failed, name, error.to_string())),
        }
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.attribute(name).ok().flatten().filter(|text| !text.is_empty())
    }

    pub fn parsed<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let nonsense = || Error::new(ErrorKind::Failed, name, "its contents make no sense");
        self.attribute(name)?.map(|text| parse(&text).ok_or_else(nonsense)).transpose()
    }

    pub fn ids(&self) -> Result<Ids, Error> {
        let id = |name| {
            let absent = || Error::new(ErrorKind::Failed, name, "sysfs has no such file");
            self.parsed(name, |text| text.parse().ok())?.ok_or_else(absent)
        };
        Ok(Ids {
            vendor: id("vendor")?,
            device: id("device")?,
            subsystem_vendor: id("subsystem_vendor")?,
            subsystem_device: id("subsystem_device")?,
        })
    }

    pub fn driver(&self) -> Option<String> {
        let link = self.directory.join("driver").read_link().ok()?;
        Some(link.file_name()?.to_string_lossy().replace(char::is_control, " "))
    }

    /// The number of errors since the kernel found the device. `None` without Advanced Error
    /// Reporting.
    pub fn errors(&self, class: PcieError) -> Result<Option<u64>, Error> {
        let (file, total) = match class {
            PcieError::Correctable => ("aer_dev_correctable", "TOTAL_ERR_COR"),
            PcieError::NonFatal => ("aer_dev_nonfatal", "TOTAL_ERR_NONFATAL"),
            PcieError::Fatal => ("aer_dev_fatal", "TOTAL_ERR_FATAL"),
        };
        self.parsed(file, |text| text.split_once(total)?.1.split_whitespace().next()?.parse().ok())
    }

    /// Whether the device has stopped answering on the bus. Without hot-plug, a dead device keeps
    /// its directory, and reads from it return all ones.
    pub fn is_unresponsive(&self) -> bool {
        // The vendor and device ids cannot be used: they are all ones in a healthy virtual
        // function.
        const COMMAND_TO_CLASS: u64 = 4;
        // Reading from a suspended device would wake it.
        if self.text("power/runtime_status").is_some_and(|status| status == "suspended") {
            return false;
        }
        let mut registers = [0; 8];
        let read = File::open(self.directory.join("config"))
            .and_then(|config| config.read_exact_at(&mut registers, COMMAND_TO_CLASS));
        read.is_ok() && registers == [0xFF; 8]
    }
}
