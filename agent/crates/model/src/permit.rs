//! Whether the cluster's limits let this node evict pods, or withhold healthy chips for a reset.

use std::fmt;

use crate::time::Moment;
use crate::value::Value;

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

impl fmt::Display for PermitRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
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

/// The Leases that hold the slots of `evict-limit`: `NAME-0`, `NAME-1` and so on.
#[derive(Clone, Debug, PartialEq)]
pub struct SlotSet {
    pub namespace: String,
    pub name: String,
}

impl SlotSet {
    pub fn names(&self, limit: u32) -> Vec<String> {
        (0..limit).map(|number| format!("{}-{number}", self.name)).collect()
    }
}

impl Default for SlotSet {
    fn default() -> Self {
        Self { namespace: "kube-system".to_owned(), name: "npu-agent-eviction".to_owned() }
    }
}

impl fmt::Display for SlotSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl Value for SlotSet {
    fn parse(text: &str) -> Result<Self, String> {
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        let is_name = |part: &str| {
            (1..=63).contains(&part.len())
                && part.chars().all(is_allowed)
                && part.trim_matches('-') == part
        };
        match text.split_once('/') {
            Some((namespace, name)) if is_name(namespace) && is_name(name) => {
                Ok(Self { namespace: namespace.to_owned(), name: name.to_owned() })
            }
            _ => {
                Err(format!("{text:?} is not a namespace and a name, such as {}", Self::default()))
            }
        }
    }
}
