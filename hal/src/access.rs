//! What a container needs in order to use a chip or a partition.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// What a container needs in order to use a chip. Parts shared by all chips repeat on each.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Access {
    pub nodes: Vec<DeviceNode>,
    /// Driver files and directories that exist on the host, to mount read-only at the same path.
    pub files: Vec<PathBuf>,
    pub env: BTreeMap<String, String>,
    pub runtime: Option<RuntimeHook>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceNode {
    pub host: PathBuf,
    pub container: PathBuf,
}

/// How to ask the vendor's container runtime for a chip.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuntimeHook {
    /// Holds the numbers of the container's chips, joined by commas.
    pub list_variable: String,
    pub number: u32,
    pub env: BTreeMap<String, String>,
}
