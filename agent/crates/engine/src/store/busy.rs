//! The one error that keeps an agent from starting, until the other agent stops.

use std::path::PathBuf;

use thiserror::Error;

/// Another agent has locked a state directory.
#[derive(Clone, Debug, PartialEq, Error)]
#[error("waiting for {}, which {holder} holds", .directory.display())]
pub struct StoreBusy {
    pub directory: PathBuf,
    pub holder: String,
}
