//! What the core asks of the probe, to change a chip's vNPUs. The HAL calls a vNPU a partition.

use npu_hal::DeviceId;
use serde::{Deserialize, Serialize};

use crate::ids::VnpuId;

/// The `call` of the error for a `Create` that the probe did not try, because a vNPU with that
/// number already existed.
pub const NUMBER_TAKEN: &str = "choose a vNPU number";

/// A chip's commands are executed one at a time, in order.
///
/// Each is answered by `Observation::Partitions` and then `Observation::PartitionDone`, unless the
/// driver's call hangs. A command that failed may still have taken effect, so only the listing can
/// be trusted. If the probe is lost meanwhile, the listing is an error, and the next probe sends a
/// correct one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PartitionCommand {
    /// `number` is a free one of the device's `partition_numbers`, and `template` is a name.
    Create { chip: DeviceId, number: u32, template: String },
    /// The driver refuses this while a container uses the vNPU.
    Destroy { chip: DeviceId, number: u32 },
}

impl PartitionCommand {
    pub fn chip(&self) -> &DeviceId {
        let (Self::Create { chip, .. } | Self::Destroy { chip, .. }) = self;
        chip
    }

    pub fn vnpu(&self) -> VnpuId {
        let (Self::Create { chip, number, .. } | Self::Destroy { chip, number }) = self;
        VnpuId::new(chip, *number)
    }
}
