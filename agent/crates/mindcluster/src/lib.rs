//! The formats of Huawei's MindCluster: its ConfigMaps, labels, annotations and policy files.
//! Nothing here does I/O, and the core knows none of these formats.
//!
//! This crate is internal to npu-agent, and has no stable interface.

pub mod admission;
pub mod code_lists;
mod config_map;
pub mod device_info;
mod document_error;
pub mod host_faults;
mod host_meanings;
mod id_list;
pub mod level_list;
pub mod node_info;
pub mod node_metadata;
pub mod pod_annotations;
mod pod_error;
pub mod policy_documents;
pub mod portions;
mod product;
pub mod recover_labels;
mod scope;
pub mod separations;
pub mod soft_share;
mod super_pod;
pub mod switch_faults;
#[cfg(test)]
mod tests;

pub use document_error::DocumentError;
pub use id_list::split;
pub use pod_error::PodError;
pub use scope::{covers, view};
