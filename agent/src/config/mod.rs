//! Settings: a flag beats an `NPU_AGENT_*` variable, which beats the file.
//!
//! `settings.rs` declares them, and `parts.rs` gives each other crate the ones that it needs.

#[cfg(test)]
mod chart_schema;
mod edits;
mod load;
mod metric_choice;
pub mod metrics_file;
mod modes;
mod parts;
mod pci;
#[cfg(test)]
mod reference;
mod settings;
mod settings_file;
mod values;
mod vendor_flags;

pub use edits::Edits;
pub use load::Origin;
pub use metric_choice::MetricChoice;
pub use npu_agent_probe::BackendChoice;
pub use settings::{Overrides, Settings};
pub use settings_file::SettingsFile;
pub use values::{Inject, LogFormat, LogLevel, RuntimeSockets, ShareCount};
pub use vendor_flags::VendorFlags;
