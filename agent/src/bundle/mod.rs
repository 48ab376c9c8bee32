//! `npu-agent bundle`: one archive with all that a bug report or a hardware ticket needs.
//!
//! The command collects it, and not the agent, so it works without one. It only reads. The layout is
//! the one that the vendor's `ascend-fd` expects.

mod agent_facts;
mod archive;
mod collect;
mod driver_access;
mod faultdiag;
mod files;
mod kernel;
mod logs;
mod policy_text;
mod program;
mod queries;
mod secrets;
mod settings_text;
mod transcript;

pub use agent_facts::AgentFacts;
pub use archive::is_complete;
pub use collect::collect;
pub use files::Places;
