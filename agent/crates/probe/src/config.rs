//! The settings that this crate needs.

use std::path::PathBuf;

use npu_agent_model::{BackendKind, Program, Timing, Value, one_of};
use npu_hal::pci::Rule;
use serde::{Deserialize, Serialize};

/// The `backend` setting.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum BackendChoice {
    Auto,
    Ascend,
    Pci,
    Mock,
}

impl Value for BackendChoice {
    fn parse(text: &str) -> Result<Self, String> {
        let choices = [
            ("auto", Self::Auto),
            ("ascend", Self::Ascend),
            ("pci", Self::Pci),
            ("mock", Self::Mock),
        ];
        one_of(text, &choices)
    }
}

/// A field without a comment is the setting of the same name.
#[derive(Clone)]
pub struct DriverConfig {
    pub backend: BackendChoice,
    pub pci: Vec<Rule>,
    pub host_root: PathBuf,
    pub driver_library: Option<PathBuf>,
    pub allow_unprivileged: bool,
    pub mock_dir: PathBuf,
    pub ipmi_device: PathBuf,
    pub share_count: u32,
    pub soft_share_dir: Option<PathBuf>,
    pub dynamic_vnpu: bool,
    pub mixed_insert: bool,
    pub single_die: Option<bool>,
    pub node_name: Option<String>,
    /// The drivers to serve. Each gets a supervisor and probes of its own.
    pub drivers: Vec<BackendKind>,
    /// The settings that are times.
    pub timing: Timing,
    /// The name under which the binary was started.
    pub program: Program,
}
