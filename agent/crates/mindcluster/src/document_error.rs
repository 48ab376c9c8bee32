//! Why a policy document is refused.

use thiserror::Error;

#[derive(Clone, Debug, PartialEq, Error)]
pub enum DocumentError {
    /// Holds the message of the JSON or YAML parser.
    #[error("{0}")]
    Syntax(String),
    #[error("the document is empty; remove it to use the defaults")]
    Empty,
    #[error("{path} must be an object of named fields")]
    NotAnObject { path: String },
    /// Two names differ only in letter case.
    #[error("{path} has both {first:?} and {second:?}")]
    RepeatedField { path: String, first: String, second: String },
    #[error("{path}: {why}")]
    InvalidField { path: String, why: String },
    #[error("no list such as SeparateNPUCodes has a code, so every fault would be unknown")]
    NoChipCodes,
    #[error("there is no list such as SeparateFaultCodes")]
    NoSwitchCodes,
    #[error("there is no FaultTypeCode with a list such as SeparateFaultCodes")]
    NoHostCodes,
    #[error("there is no FaultFrequency or FaultDuration, and {unknown:?} is unknown")]
    NoRules { unknown: String },
    #[error("there is no `enabled`, which would mean off, and {unknown:?} is unknown")]
    NoEnabledField { unknown: String },
}
