//! What the detectors of degradation keep over a restart.

use serde::{Deserialize, Serialize};

use crate::values::{Degradation, Timestamp};

/// One detector's part. Nothing in it changes with each reading.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Finding {
    pub active: Option<Active>,
    /// How often the reason has begun since the chip last proved to be well.
    pub times: u32,
    /// The links that were seen to work, so that a dead one is not taken for an unused one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub working_links: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Active {
    pub sign: Degradation,
    pub since: Timestamp,
    /// As it was when the sign was first seen.
    pub evidence: String,
}
