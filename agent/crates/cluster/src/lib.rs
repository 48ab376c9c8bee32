//! Publishes the node's state in the API server, and takes operators' edits and policy from it.
//!
//! The API server may be slow, unreachable or refusing at any time. No other part of the agent waits
//! for it, and each writer catches up by writing the difference from the wanted state.
//!
//! This crate is internal to npu-agent, and has no stable interface.

mod client_pool;
mod condition;
mod config;
mod context;
mod cordon;
mod device_info;
mod device_info_copy;
mod event;
mod event_file;
mod event_queue;
mod event_source;
mod events;
mod eviction_answer;
mod eviction_check;
mod evictor;
pub mod fleet;
#[cfg(test)]
mod fuzz;
pub mod host;
mod job_directory;
pub mod job_files;
mod machine;
mod node;
pub mod node_info;
pub mod node_plan;
mod ownership;
mod pause;
pub mod permit;
mod pod_annotator;
mod pod_ends;
mod pod_update;
mod pods;
mod policy;
mod readiness_gate;
mod report_limit;
mod run;
pub mod summary;
mod taints;
mod watched;
pub mod withdraw;

pub use config::ClusterConfig;
pub use event::{AGENT_WILL_EVICT, KUBELET_WILL_NOT_EVICT, NOT_EVICTED};
pub use policy::POLICY;
pub use run::run;
