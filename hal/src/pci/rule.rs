//! Which devices to offer, and as what.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize, de};

/// A vendor, device or subsystem id. It is always written in hexadecimal, as `lspci -n` has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id(pub u16);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a PCI id: expected up to four hexadecimal digits, such as 10ee")]
pub struct ParseIdError(String);

/// One kind of device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct Rule {
    /// The extended resource, such as `xilinx.com/fpga`.
    pub resource: String,
    pub vendor: Id,
    pub device: Id,
    /// Any, if absent.
    pub subsystem_vendor: Option<Id>,
    /// Any, if absent.
    pub subsystem_device: Option<Id>,
    /// The kernel driver that must be bound. Any will do, if absent.
    pub driver: Option<String>,
    /// Labels for a node that has such a device.
    #[serde(default, deserialize_with = "or_empty")]
    pub labels: BTreeMap<String, String>,
    /// Directories under the device's own in sysfs, such as `drm/renderD*`. Each stands for the device
    /// node that its `uevent` names, and each pattern must find one.
    #[serde(default, deserialize_with = "or_empty")]
    pub nodes: Vec<String>,
    /// Device nodes that every such device needs.
    #[serde(default, deserialize_with = "or_empty")]
    pub shared_nodes: Vec<PathBuf>,
    /// Files and directories to mount read-only, where the host has them.
    #[serde(default, deserialize_with = "or_empty")]
    pub mounts: Vec<PathBuf>,
}

/// Accepts a key that has no value, as when its entries are commented out.
fn or_empty<'de, D: serde::Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// The ids that a PCI function reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ids {
    pub vendor: Id,
    pub device: Id,
    pub subsystem_vendor: Id,
    pub subsystem_device: Id,
}

impl Rule {
    /// Whether one device could match both rules.
    pub fn overlaps(&self, other: &Self) -> bool {
        let agree = |a: Option<Id>, b: Option<Id>| a.zip(b).is_none_or(|(a, b)| a == b);
        (self.vendor, self.device) == (other.vendor, other.device)
            && agree(self.subsystem_vendor, other.subsystem_vendor)
            && agree(self.subsystem_device, other.subsystem_device)
    }

    pub(super) fn matches(&self, ids: Ids) -> bool {
        (self.vendor, self.device) == (ids.vendor, ids.device)
            && self.subsystem_vendor.is_none_or(|id| id == ids.subsystem_vendor)
            && self.subsystem_device.is_none_or(|id| id == ids.subsystem_device)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}", self.0)
    }
}

impl FromStr for Id {
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.strip_prefix("0x").unwrap_or(&lower);
        match u16::from_str_radix(digits, 16) {
            Ok(id) if !digits.starts_with('+') => Ok(Self(id)),
            _ => Err(ParseIdError(text.chars().take(40).collect())),
        }
    }
}

impl Serialize for Id {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Parses the raw text, since YAML reads `1e24` as a float and `5010` as a decimal number.
impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
