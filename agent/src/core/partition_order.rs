//! What the core asks of the probe, to change a chip's partitions.

use npu_hal::DeviceId;
use serde::{Deserialize, Serialize};

/// A chip's orders are carried out one at a time, in the order given.
///
/// Each is answered by `Observation::Partitions` and then `Observation::PartitionDone`, unless the
/// driver's call hangs. An order that failed may still have taken effect, so believe only the
/// listing. If the probe is lost meanwhile the listing is an error, and the next probe sends a
/// true one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PartitionOrder {
    /// `number` is a free one of the device's `partition_numbers`, and `template` a name.
    Make { chip: DeviceId, number: u32, template: String },
    /// The driver refuses this while a container uses the partition.
    Destroy { chip: DeviceId, number: u32 },
}

impl PartitionOrder {
    pub fn chip(&self) -> &DeviceId {
        let (Self::Make { chip, .. } | Self::Destroy { chip, .. }) = self;
        chip
    }
}
