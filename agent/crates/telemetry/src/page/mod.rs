//! The web page at `/`, which shows the node at a glance.

mod assets;
mod chip;
mod document;
mod plot;
mod timeline;
mod timeline_cache;
mod timeline_list;

pub use assets::SECURITY_POLICY;
pub use document::{Contents, running, waiting};
pub use timeline_cache::TimelineCache;
