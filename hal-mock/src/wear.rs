//! The errors that a chip's memory has had. They stay with the chip for life.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// A real chip is due for replacement at 64.
const MAX_RETIRED_PAGES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Wear {
    /// On top of the few that most simulated chips start with.
    pub(crate) single_bit_errors: u32,
    /// Each was retired after one multi-bit error.
    pub(crate) retired: Vec<RetiredPage>,
    /// Single-bit and multi-bit errors since the chip booted.
    pub(crate) since_boot: [u32; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RetiredPage {
    /// A bank of the first stack and channel. Without one, each page is in a channel of its own.
    pub bank: Option<u32>,
    pub unix_seconds: u64,
}

impl Wear {
    pub fn add_single_bit_errors(&mut self, count: u32) {
        self.single_bit_errors = self.single_bit_errors.saturating_add(count);
        self.since_boot[0] = self.since_boot[0].saturating_add(count);
    }

    pub fn retire_pages(&mut self, count: u32, bank: Option<u32>) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let page = RetiredPage { bank, unix_seconds: now.as_secs() };
        self.retired.resize(MAX_RETIRED_PAGES.min(self.retired.len() + count as usize), page);
        self.since_boot[1] = self.since_boot[1].saturating_add(count);
    }
}
