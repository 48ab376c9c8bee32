//! The classes of entries. Each has its own rate limit and its own share of a chip's file, so a
//! storm of one class costs the others nothing.

use crate::entry::{Entry, kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Pod,
    /// A code that only reports.
    Harmless,
    /// A reason without a code.
    Condition,
    Fault,
    Separation,
    Eviction,
    Repair,
    Operator,
    /// Slots, versions and gaps, and whatever a later release has written.
    Other,
    Readings,
}

impl Class {
    pub fn of(entry: &Entry) -> Self {
        match entry.kind.as_str() {
            kind::REASON if entry.is_named(&["separation", "escalation"]) => Self::Separation,
            kind::REASON if entry.is_fault() => Self::Fault,
            kind::REASON if entry.level.is_some() => Self::Harmless,
            kind::REASON => Self::Condition,
            kind::POD => Self::Pod,
            kind::LIFTED => Self::Separation,
            kind::EVICTION | kind::CONTAINERS => Self::Eviction,
            kind::RESET | kind::TEST => Self::Repair,
            kind::OPERATOR => Self::Operator,
            _ => Self::Other,
        }
    }

    /// A healthy node has these all day.
    pub fn is_routine(self) -> bool {
        matches!(self, Self::Pod | Self::Harmless)
    }
}
