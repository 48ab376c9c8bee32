//! Reads the settings file, and combines it with the flags.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use npu_agent_document::{Document, Mistake, YamlSection};
use npu_agent_engine::policy::SECTION;
use npu_agent_engine::text_file::{self, Contents};
use npu_agent_probe::BackendChoice;

use super::settings::{Overrides, Settings};
use super::settings_file::SettingsFile;

/// What settings are made from. The agent keeps it, to tell what an edit of the file would change.
#[derive(Debug)]
pub struct Origin {
    pub file: SettingsFile,
    /// These win over the file.
    pub flags: Overrides,
    /// What the file held at start.
    pub from_file: Overrides,
    /// These lose to the file. Only drop-in mode has any.
    pub defaults: Overrides,
}

impl Origin {
    pub fn resolve(self) -> Result<Settings> {
        let settings = self.with_file(self.from_file.clone())?;
        Ok(Settings { origin: Some(Arc::new(self)), ..settings })
    }

    /// The checked settings that a start would have if the file held `from_file`.
    pub fn with_file(&self, from_file: Overrides) -> Result<Settings> {
        let mut settings =
            Settings::resolve(self.flags.clone(), from_file.or(self.defaults.clone()))?;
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
}

impl SettingsFile {
    /// The checked settings that result from `flags` and this file.
    pub fn resolve(&self, flags: Overrides) -> Result<Settings> {
        let (from_file, defaults) = (self.load()?, Overrides::default());
        Origin { file: self.clone(), flags, from_file, defaults }.resolve()
    }

    /// For the commands that need only the socket. It also returns what is wrong with the file.
    pub fn admin_socket(&self) -> Result<(PathBuf, Option<anyhow::Error>)> {
        let contents = text_file::read_or_give_up(self.path());
        let device_plugin_dir = env::var_os("NPU_AGENT_DEVICE_PLUGIN_DIR").map(Into::into);
        let flags = Overrides { device_plugin_dir, ..Overrides::default() };
        let socket = Settings::paths_only(flags, &contents)?.detect_drop_in().admin_socket;
        Ok((socket, self.parse_and_name(&contents).err()))
    }

    pub fn load(&self) -> Result<Overrides> {
        self.parse_and_name(&text_file::read_or_give_up(self.path()))
    }

    fn parse_and_name(&self, contents: &Contents) -> Result<Overrides> {
        self.parse(contents).with_context(|| format!("settings in {}", self.path().display()))
    }

    /// Reads all but the `policy` section. That is the engine's to read, since a mistake in it must
    /// not stop the start, even if it makes the file invalid YAML.
    pub fn parse(&self, contents: &Contents) -> Result<Overrides> {
        let text = contents.as_ref().map_err(|error| anyhow!("{error}"))?;
        ensure!(text.is_some() || !self.is_required(), "No such file");
        let text = text.as_deref().unwrap_or_default();
        let overrides = read_overrides(text).or_else(|mistake| {
            read_overrides(&YamlSection::split(text, SECTION).rest).map_err(|_| mistake)
        });
        Ok(overrides?)
    }
}

impl Settings {
    /// The defaults, and the paths that commands need, however broken the rest of the file is.
    pub fn paths_only(flags: Overrides, file: &Contents) -> Result<Self> {
        let text = file.as_ref().ok().and_then(Option::as_deref).unwrap_or_default();
        let from_file = Overrides {
            admin_socket: path_in(text, "admin-socket"),
            device_plugin_dir: path_in(text, "device-plugin-dir"),
            host_root: path_in(text, "host-root"),
            policy_dir: path_in(text, "policy-dir"),
            state_dir: path_in(text, "state-dir"),
            ..Overrides::default()
        };
        Self::resolve(flags, from_file)
    }
}

fn read_overrides(text: &str) -> Result<Overrides, Mistake> {
    Overrides::read(&Document::yaml(text)?.root())
}

/// One setting, from a file whose other lines may be wrong in any way.
fn path_in(text: &str, key: &str) -> Option<PathBuf> {
    let section = YamlSection::split(text, key).section;
    let own_line = section.trim_start().lines().next().unwrap_or_default();
    let document =
        [text, &section, own_line].into_iter().find_map(|part| Document::yaml(part).ok())?;
    let entries = document.root().entries().ok()?;
    let (_, item) = entries.iter().find(|(name, _)| *name == key)?;
    item.required().ok()
}
