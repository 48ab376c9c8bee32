//! Gives chips to containers: the device plugin with its Volcano admission, the DRA driver, and
//! the CDI specs that both can use.
//!
//! This crate is internal to npu-agent, and has no stable interface.

pub mod cdi;
mod channel;
mod config;
mod device_plugin;
pub mod dra;
mod finished_pods;
mod holders;
mod no_kubelet;
pub mod quota_files;
mod runtime_holders;
mod serve;
pub mod socket_name;

pub use config::PluginConfig;
pub use no_kubelet::kubelet_file;
pub use serve::serve;
