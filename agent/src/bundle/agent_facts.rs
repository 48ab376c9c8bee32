//! What a bundle needs, and only the running agent knows.

use std::path::{self, PathBuf};
use std::sync::Arc;

use npu_agent_engine::NodeReader;
use npu_agent_history::{History, Point};
use npu_hal::Device;
use serde::{Deserialize, Serialize};

use super::files::Places;
use super::policy_text;
use crate::config::Settings;
use crate::logging::LogTail;

/// The parts of the agent that the admin socket otherwise has no use for.
#[derive(Clone)]
pub struct AgentFacts {
    settings: Arc<Settings>,
    log: LogTail,
}

/// The answer to `Request::Facts`.
#[derive(Serialize, Deserialize)]
pub struct Facts {
    /// The command cannot work these out, since it does not see the agent's flags.
    pub settings: Vec<(String, String)>,
    pub places: Places,
    pub policy: String,
    pub log: String,
    pub chips: Vec<ChipFacts>,
}

#[derive(Serialize, Deserialize)]
pub struct ChipFacts {
    pub device: Device,
    pub recent: Vec<Point>,
}

impl AgentFacts {
    pub fn new(settings: &Settings, log: LogTail) -> Self {
        Self { settings: Arc::new(settings.clone()), log }
    }

    pub fn gather(&self, reader: &NodeReader, history: &History) -> Facts {
        let snapshot = reader.current();
        let chips = snapshot.chips.iter().map(|chip| ChipFacts {
            device: Device::clone(&chip.device),
            recent: history.recent(&chip.device.id),
        });
        let absolute = |path: PathBuf| path::absolute(&path).unwrap_or(path);
        let Places { settings_file, policy_dir, state_dir } = Places::of(&self.settings);
        Facts {
            settings: self.settings.listing(),
            places: Places {
                settings_file: settings_file.map(absolute),
                policy_dir: absolute(policy_dir),
                state_dir: absolute(state_dir),
            },
            policy: policy_text::render(&reader.policy.borrow()),
            log: self.log.text(),
            chips: chips.collect(),
        }
    }
}
