//! The state of the node's drivers, and changes to its set of chips.

use std::fmt;
use std::sync::Arc;

use npu_hal::{Device, DeviceId};

/// Each part of the core keeps its own map by chip, and applies these to it.
#[derive(Clone, Debug)]
pub enum InventoryChange {
    Added(Arc<Device>),
    /// A known chip has a new description.
    Updated(Arc<Device>),
    /// Another chip now has a known chip's id, and must not inherit its record.
    Replaced(Arc<Device>),
    /// Switching mixed insert on or off renames a chip. `Updated` or `Replaced` follows.
    Renamed {
        from: DeviceId,
        to: DeviceId,
    },
    Removed(DeviceId),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum DriverState {
    #[default]
    Opening,
    Open,
    Unavailable(String),
    /// The host has no device for this driver.
    Absent,
    /// The node is paused, and no probe has the driver open.
    Paused,
}

/// A problem that a new probe, which opens the driver again, might solve.
#[derive(Clone, Debug, PartialEq)]
pub enum ReopenReason {
    /// The host has changed in this way since the driver was opened.
    Outdated(String),
    /// A reset may have changed the chips' ids.
    AfterReset,
    /// No chip answers.
    DriverSilent,
    /// No chip gives readings.
    NoReadings,
    /// This many cards or chips cannot be addressed or identified.
    Incomplete(usize),
    NoChips,
    /// Some chip is lost, missing, silent or without readings.
    ChipUnreachable,
}

impl fmt::Display for ReopenReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Outdated(change) => f.write_str(change),
            Self::AfterReset => f.write_str("chips were reset"),
            Self::DriverSilent => f.write_str("the whole driver gives no answer, for any chip"),
            Self::NoReadings => f.write_str("the driver gives no readings, for any chip"),
            Self::Incomplete(count) => {
                write!(f, "{count} of the driver's cards or chips cannot be identified")
            }
            Self::NoChips => f.write_str("the driver lists no chips"),
            Self::ChipUnreachable => f.write_str("a chip cannot be reached"),
        }
    }
}
