//! The machine file: what a server is made of.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_saphyr::UserMessageFormatter;

use crate::condition::Condition;
use crate::defaults::is_default;

macro_rules! catalogue {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../machines/", $name, ".yaml"))),)*]
    };
}

/// The built-in machine files, by name.
pub const CATALOGUE: &[(&str, &str)] = catalogue![
    "atlas-200t-a2-box16",
    "atlas-300i-a2",
    "atlas-300i-duo",
    "atlas-300i-pro",
    "atlas-300i",
    "atlas-300t-a2",
    "atlas-300t",
    "atlas-300v",
    "atlas-350",
    "atlas-800-9000",
    "atlas-800i-a2",
    "atlas-800t-a2",
    "atlas-850",
    "atlas-900-a3",
    "atlas-9000-a3",
    "atlas-950-superpod",
];

const MAX_CHIPS: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Spec {
    pub description: String,
    /// Decides which calls the driver supports.
    pub family: Family,
    pub driver_version: String,
    pub chip_name: String,
    pub board_id: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub mainboard_id: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub product: Option<String>,
    /// The product of each chip whose card differs from `product`, by physical id.
    #[serde(default, skip_serializing_if = "is_default")]
    pub products: BTreeMap<u8, String>,
    /// An A3 starts with its dies independent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub single_die: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub cores: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub hbm_mb: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub ddr_mb: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub super_pod: Option<SuperPod>,
    /// Whether each chip has a RoCE port with an address.
    #[serde(default, skip_serializing_if = "is_default")]
    pub roce: bool,
    /// Functions that an older library lacks. Only `open_backend` hides them; the shared library
    /// always exports them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub missing_symbols: Vec<String>,
    /// Further cards, or 950 chips, that the driver counts but cannot address.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unlisted: u8,
    pub readings: Ranges,
    /// In the order of their logical ids.
    pub chips: Vec<Chip>,
    /// Without these, the machine starts healthy and idle.
    #[serde(default, skip_serializing_if = "is_default")]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    A310,
    A310p,
    A910a,
    A910b,
    A3,
    A950,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct SuperPod {
    pub id: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub size: u32,
    pub server_index: u32,
    pub kind: u32,
}

/// Pairs are the value at idle and at full load.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Ranges {
    pub watts: [f64; 2],
    pub celsius: [f64; 2],
    pub megahertz: [f64; 2],
    pub volts: f64,
    pub idle_memory_mb: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Chip {
    pub physical: u8,
    /// The logical id, if it differs from the chip's index in the list.
    #[serde(skip_serializing_if = "is_default")]
    pub logical: Option<u8>,
    /// The card id. A 950 has none.
    #[serde(skip_serializing_if = "is_default")]
    pub card: Option<u16>,
    /// Chips in the same group are reset together. A chip with no group is reset alone.
    #[serde(skip_serializing_if = "is_default")]
    pub reset_group: Option<u8>,
    #[serde(skip_serializing_if = "is_default")]
    pub pci_bus: Option<u8>,
    #[serde(skip_serializing_if = "is_default")]
    pub numa_node: Option<u8>,
}

impl Chip {
    /// The chip's IPv4 address, in a range that is reserved for documentation.
    pub(crate) fn address(&self) -> [u8; 4] {
        [192, 0, 2, self.physical.wrapping_add(10)]
    }
}

impl Spec {
    pub fn parse(yaml: &str) -> Result<Self> {
        let spec: Self = serde_saphyr::from_str(yaml)
            .map_err(|error| anyhow!(error.render_with_formatter(&UserMessageFormatter)))?;
        ensure!(spec.chips.len() <= MAX_CHIPS, "a machine has at most {MAX_CHIPS} chips");
        let (mut seen, mut seen_logical) = (BTreeSet::new(), BTreeSet::new());
        for (index, chip) in spec.chips.iter().enumerate() {
            let logical = spec.logical(index);
            ensure!(seen_logical.insert(logical), "two chips have logical id {logical}");
            ensure!(seen.insert(chip.physical), "two chips have physical id {}", chip.physical);
            ensure!(
                chip.card.is_none() == (spec.family == Family::A950),
                "chip {}: a950 chips have no `card`, and all others need one",
                chip.physical
            );
        }
        Ok(spec)
    }

    /// Whether the chips are on PCIe cards, and not on the server's own board.
    pub(crate) fn has_plug_in_cards(&self) -> bool {
        match self.family {
            Family::A310 | Family::A310p => true,
            Family::A910a => matches!(self.board_id, 0x01 | 0x03 | 0x06),
            Family::A910b => matches!(self.board_id, 0x10..=0x13 | 0x28 | 0x29),
            Family::A3 => false,
            Family::A950 => self.mainboard_id.is_some_and(|id| id >= 0x60),
        }
    }

    pub fn has_hccs(&self) -> bool {
        match self.family {
            Family::A910b => {
                !self.has_plug_in_cards() && !matches!(self.board_id, 0x33 | 0x37 | 0x3C)
            }
            family => family == Family::A3,
        }
    }

    pub fn has_network_ports(&self) -> bool {
        self.roce || self.family == Family::A950
    }

    /// This chip, and those that share its PCI address. There are none if it has no PCIe link.
    pub fn chips_on_pcie_link_of(&self, physical: u32) -> Vec<u32> {
        let named = self.chips.iter().find(|chip| u32::from(chip.physical) == physical);
        let bus = named.and_then(|chip| chip.pci_bus).filter(|_| self.family != Family::A3);
        let sharing = self.chips.iter().filter(|chip| bus.is_some() && chip.pci_bus == bus);
        sharing.map(|chip| chip.physical.into()).collect()
    }

    /// A chip's logical id while all chips are up.
    pub(crate) fn logical(&self, index: usize) -> usize {
        self.chips[index].logical.map_or(index, usize::from)
    }

    /// The number in the name of a chip's device node.
    pub(crate) fn node_number(&self, index: usize) -> usize {
        if self.family == Family::A950 {
            self.logical(index)
        } else {
            self.chips[index].physical.into()
        }
    }
}
