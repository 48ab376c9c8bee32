//! What is wrong with a chip's links, and what they have counted.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::defaults::is_default;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LinkState {
    pub damage: LinkDamage,
    pub counters: LinkCounters,
}

/// It stays with the slot, until it is mended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct LinkDamage {
    /// By link, for those that do not have all four.
    #[serde(skip_serializing_if = "is_default")]
    pub hccs_lanes: BTreeMap<u8, u8>,
    #[serde(skip_serializing_if = "is_default")]
    pub pcie_lanes: Option<u8>,
    #[serde(skip_serializing_if = "is_default")]
    pub pcie_gigatransfers: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub no_optical_module: bool,
    /// This and the next two are by lane.
    #[serde(skip_serializing_if = "is_default")]
    pub sent_milliwatts: BTreeMap<u8, f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub received_milliwatts: BTreeMap<u8, f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub snr_decibels: BTreeMap<u8, f64>,
}

/// They start again from zero when the chip boots.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LinkCounters {
    /// This and `hccs_retries` are by link.
    pub hccs_crc_errors: [u32; 8],
    pub hccs_retries: [u32; 8],
    /// Each is a failed CRC, a retry and a correctable error.
    pub pcie_errors: u32,
    pub fec_corrected: u64,
    pub fec_uncorrected: u64,
    pub downs: u32,
}

/// A healthy machine that has run for a while has counted a few errors too.
impl Default for LinkCounters {
    fn default() -> Self {
        Self {
            hccs_crc_errors: std::array::from_fn(|link| link as u32),
            fec_corrected: 120_000,
            fec_uncorrected: 4,
            downs: 1,
            ..Self::ZERO
        }
    }
}

impl LinkCounters {
    pub const ZERO: Self = Self {
        hccs_crc_errors: [0; 8],
        hccs_retries: [0; 8],
        pcie_errors: 0,
        fec_corrected: 0,
        fec_uncorrected: 0,
        downs: 0,
    };

    /// Ten more errors make each 32-bit counter wrap to zero.
    pub fn set_near_wrap(&mut self) {
        const NEAR_WRAP: u32 = u32::MAX - 9;
        self.hccs_crc_errors = [NEAR_WRAP; 8];
        self.hccs_retries = [NEAR_WRAP; 8];
        self.pcie_errors = NEAR_WRAP;
    }
}
