//! `npu-agent report`: one page of evidence about a chip, for a hardware ticket.
//!
//! The agent gathers the document, and the command line prints it as text or as JSON.

mod document;
mod gather;
mod memory;
mod past;
mod text;

pub use document::ChipReport;
pub use gather::{gather, node_name};
pub use text::render;
