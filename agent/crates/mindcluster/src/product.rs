//! The differences between Ascend products that MindCluster's formats depend on.

use npu_hal::Device;

pub const A3: &str = "Ascend910A3";
pub const A950: &str = "Ascend950";

pub fn is_950(device: &Device) -> bool {
    device.identity.family == A950
}

/// Whether it is of any family but the 310s. Only these chips have network health and rank tables.
pub fn is_training_chip(device: &Device) -> bool {
    !device.identity.family.starts_with("Ascend310")
}

pub fn is_duo(device: &Device) -> bool {
    device.identity.board.as_deref() == Some("Atlas 300I Duo")
}

/// The resource's name without the suffix for the card's product, which mixed-insert mode adds.
pub fn family_resource(device: &Device) -> &str {
    device.resource.split('-').next().unwrap_or_default()
}
