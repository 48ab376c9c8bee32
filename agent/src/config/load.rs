//! Reads the settings file, and combines it with the flags.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use npu_agent_engine::text_file;
use npu_agent_probe::BackendChoice;

use super::pci;
use super::settings::{Overrides, Settings};
use super::settings_file::SettingsFile;

impl SettingsFile {
    /// The checked settings that result from `flags` and this file.
    pub fn resolve(&self, flags: Overrides) -> Result<Settings> {
        let mut settings = Settings::resolve(flags, self.load()?)?;
        settings.file = Some(self.clone());
        ensure!(settings.kubelet || !settings.volcano, "volcano needs kubelet on");
        if !settings.kubelet {
            settings.node_name = None;
        } else if settings.node_name.is_none() {
            settings.node_name = env::var("NODE_NAME").ok().filter(|name| !name.is_empty());
        }
        ensure!(
            !settings.volcano || (settings.node_name.is_some() && settings.mindcluster),
            "volcano needs mindcluster on, and the node's name in node-name or NODE_NAME"
        );
        ensure!(
            settings.backend != BackendChoice::Pci || !settings.pci.is_empty(),
            "backend pci needs rules under `pci` in the settings file"
        );
        settings.check_modes()?;
        Ok(settings)
    }

    /// For the commands that need only the socket. It skips the checks of [`Self::resolve`], which
    /// could fail outside the agent's pod.
    pub fn admin_socket(&self) -> Result<PathBuf> {
        let device_plugin_dir = env::var_os("NPU_AGENT_DEVICE_PLUGIN_DIR").map(Into::into);
        let flags = Overrides { device_plugin_dir, ..Overrides::default() };
        Ok(Settings::resolve(flags, self.load()?)?.detect_drop_in().admin_socket)
    }

    pub fn load(&self) -> Result<Overrides> {
        self.parse(&text_file::read(self.path()))
            .with_context(|| format!("settings in {}", self.path().display()))
    }

    pub fn parse(&self, contents: &text_file::Contents) -> Result<Overrides> {
        let text = contents.as_ref().map_err(|error| anyhow!("{error}"))?;
        ensure!(text.is_some() || !self.is_required(), "No such file");
        // An empty file is YAML's null.
        let parsed: Option<Overrides> = serde_saphyr::from_str(text.as_deref().unwrap_or_default())
            .map_err(|error| anyhow!("{}", error.without_snippet()))?;
        let overrides = parsed.unwrap_or_default();
        pci::check(overrides.pci.as_deref().unwrap_or_default())?;
        Ok(overrides)
    }
}
