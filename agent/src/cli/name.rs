//! The name under which the binary was started.

use std::path::Path;

#[derive(Clone, Copy, PartialEq)]
pub enum Name {
    Agent,
    /// Kubectl runs `kubectl-npu` for `kubectl npu`.
    Plugin,
    /// Kubectl runs `kubectl_complete-npu` to complete the plugin's arguments.
    Completer,
}

impl Name {
    pub fn of_this_process() -> Self {
        let started_as = std::env::args_os().next().unwrap_or_default();
        match Path::new(&started_as).file_name().and_then(|name| name.to_str()) {
            Some("kubectl-npu") => Self::Plugin,
            Some("kubectl_complete-npu") => Self::Completer,
            _ => Self::Agent,
        }
    }

    /// What a user types to run it.
    pub fn typed(self) -> &'static str {
        match self {
            Self::Agent => "npu-agent",
            Self::Plugin | Self::Completer => "kubectl npu",
        }
    }
}
