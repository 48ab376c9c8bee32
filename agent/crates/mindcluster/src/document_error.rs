//! Why a policy document is refused.

use npu_agent_document::Mistake;
use thiserror::Error;

#[derive(Clone, Debug, PartialEq, Error)]
pub enum DocumentError {
    #[error(transparent)]
    Mistake(#[from] Mistake),
    #[error("the document is empty; remove it to use the defaults")]
    Empty,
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
