//! A node's position in its super pod, as MindCluster writes it.

use npu_hal::Device;

use crate::product::is_950;

/// MindCluster's value for a number that could not be read.
const UNKNOWN: i32 = -2;

pub struct Position {
    pub super_pod: i32,
    pub server: i32,
    /// Set only where the super pod has racks.
    pub rack: Option<i32>,
}

impl Position {
    /// Takes the position from the first device that reports one.
    pub fn of<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Self {
        for device in devices {
            let Some(super_pod) = device.super_pod else { continue };
            let has_racks = is_950(device) && matches!(super_pod.kind, 1 | 2);
            return Self {
                super_pod: super_pod.id.cast_signed(),
                server: super_pod.server_index.cast_signed(),
                rack: has_racks.then_some(super_pod.rack.cast_signed()),
            };
        }
        Self { super_pod: UNKNOWN, server: UNKNOWN, rack: None }
    }
}
