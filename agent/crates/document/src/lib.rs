//! Reads the YAML and JSON that operators write, with errors that name the line and the key.
//!
//! A file is first parsed into a [`Document`], which keeps lines, repeated keys, and each value as
//! it was typed. A format's reader then walks it as [`Item`]s. Nothing here does I/O.
//!
//! This crate is internal to npu-agent, and has no stable interface.

mod item;
mod json;
mod keys;
mod mistake;
mod tree;
mod yaml;
mod yaml_section;

pub use item::Item;
pub use mistake::{Mistake, Warnings};
pub use tree::Document;
pub use yaml_section::YamlSection;
