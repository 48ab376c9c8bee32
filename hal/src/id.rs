//! The numbers and names that identify a chip.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// A chip's host-wide number. It survives reboots and may have gaps.
    PhysicalId
}
number! {
    /// A chip's index among those the driver shows this process. It shifts when one is missing.
    LogicalId
}
number! {
    /// A card's slot number. It is sparse and need not start at 0.
    CardId
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardPosition {
    pub card: CardId,
    /// The chip's index on its card.
    pub chip: u32,
}

/// The name that kubelet knows a device by, such as `Ascend910-3`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeviceId(pub String);

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
