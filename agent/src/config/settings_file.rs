//! Where the settings file is.

use std::path::{Path, PathBuf};

const DEFAULT_FILE: &str = "/etc/npu-agent/config.yaml";

/// The `--config` flag.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct SettingsFile {
    /// A YAML file whose keys are the flags of `run` [default: /etc/npu-agent/config.yaml]
    #[arg(long, env = "NPU_AGENT_CONFIG", hide_env_values = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl SettingsFile {
    pub fn at(path: PathBuf) -> Self {
        Self { config: Some(path) }
    }

    pub fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(DEFAULT_FILE))
    }

    /// A file that the user named must exist. The default one need not.
    pub fn is_required(&self) -> bool {
        self.config.is_some()
    }
}
