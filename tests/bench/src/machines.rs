//! The simulated servers that are measured.

use anyhow::{Context, Result};
use npu_hal_mock::{CATALOGUE, Spec};

/// DCMI lists at most 64 cards.
const CHIPS_ON_CARD: usize = 4;

#[derive(Clone, Copy)]
pub struct Model {
    name: &'static str,
    pub resource: &'static str,
    /// In place of the catalogue's own chips.
    chips: Option<usize>,
}

pub const TRAINING: Model =
    Model { name: "atlas-800t-a2", resource: "huawei.com/Ascend910", chips: None };
/// Its chips can be shared.
pub const INFERENCE: Model =
    Model { name: "atlas-300i-pro", resource: "huawei.com/Ascend310P", chips: None };

impl Model {
    pub fn with_chips(self, count: usize) -> Self {
        Self { chips: Some(count), ..self }
    }

    pub fn machine_file(&self) -> Result<String> {
        let (_, file) = CATALOGUE.iter().find(|(name, _)| *name == self.name).context(self.name)?;
        let Some(count) = self.chips else { return Ok((*file).to_owned()) };
        let mut spec = serde_json::to_value(Spec::parse(file)?)?;
        let chip =
            |at| serde_json::json!({"physical": at, "card": at / CHIPS_ON_CARD, "pci-bus": at + 1});
        spec["chips"] = (0..count).map(chip).collect();
        Ok(spec.to_string())
    }
}

/// The chip in an id such as `Ascend910-3` or `Ascend310P-3-17`.
pub fn chip_of(id: &str) -> Option<u32> {
    id.split('-').nth(1)?.parse().ok()
}
