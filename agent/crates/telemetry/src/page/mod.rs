//! The web page at `/`, which shows the node at a glance.

mod assets;
mod chip;
mod document;

pub use assets::SECURITY_POLICY;
pub use document::{running, waiting};
