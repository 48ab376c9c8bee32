//! Whether the cluster's limits let this node evict pods, or withhold healthy chips for a reset.

use crate::time::Moment;

/// The latest answer from the limits.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Permit {
    /// The limits have not been asked, or have not answered yet.
    #[default]
    Absent,
    /// A grant is short, and is renewed for as long as it is wanted and the limits allow it.
    Granted {
        until: Moment,
    },
    Refused(PermitRefusal),
}

#[derive(Clone, Debug, PartialEq)]
pub enum PermitRefusal {
    /// As many nodes as `evict-limit` allows have begun lately.
    Limit(String),
    /// Work must leave so many nodes that the faults may be a false alarm.
    TooManyNodes(String),
    /// The limits cannot be checked.
    Unknown(String),
}

impl Permit {
    pub fn is_granted(&self, now: Moment) -> bool {
        matches!(self, Self::Granted { until } if now < *until)
    }
}

impl std::fmt::Display for PermitRefusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self::Limit(why) | Self::TooManyNodes(why) | Self::Unknown(why)) = self;
        f.write_str(why)
    }
}

/// What the core needs from the limits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PermitNeed {
    /// Something waits for a permit, or is being done under one.
    pub wanted: bool,
    /// How often a permit has been acted on since the agent started. If this has not risen by the
    /// time that a permit is no longer wanted, the node has not begun and must hold nobody up.
    pub uses: u64,
}
