use serde::{Deserialize, Serialize};

/// A driver call that gave no value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{call}: {detail}")]
#[non_exhaustive]
pub struct Error {
    pub kind: ErrorKind,
    /// The driver's name for the call.
    pub call: String,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// This driver or chip has no such value. Not a fault.
    Unsupported,
    /// The call is not allowed for this caller, or in the chip's current mode.
    Denied,
    /// The chip is booting, resetting or off the bus.
    Gone,
    /// Anything else; asking again may work.
    Failed,
}

impl Error {
    pub fn new(kind: ErrorKind, call: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { kind, call: call.into(), detail: detail.into() }
    }
}
