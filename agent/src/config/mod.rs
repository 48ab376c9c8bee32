//! Settings: a flag beats an `NPU_AGENT_*` variable, which beats the file.
//!
//! `settings.rs` declares them, and `parts.rs` gives each other crate the ones that it needs.

#[cfg(test)]
mod chart_schema;
mod edits;
mod load;
pub mod metrics_file;
mod modes;
mod parts;
mod pci;
mod settings;
mod settings_file;
mod values;

pub use edits::Edits;
pub use load::Origin;
pub use metrics_file::MetricsFile;
pub use npu_agent_probe::BackendChoice;
pub use settings::{Overrides, Settings};
pub use settings_file::SettingsFile;
pub use values::{Inject, LogFormat, LogLevel, RuntimeSockets, ShareCount};
