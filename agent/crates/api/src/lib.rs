//! Clients of the Kubernetes API server, kubelet's pod-resources API and the container runtime, and
//! the loop that reconciles objects in the API server.
//!
//! This crate is internal to npu-agent, and has no stable interface.

mod access;
mod api;
mod client;
pub mod containers;
pub mod jitter;
mod kubectl_proxy;
mod list_watch;
pub mod listing;
mod liveness;
mod pod;
mod pod_replacement;
pub mod pod_resources;
mod read_retries;
mod reconcile;
mod retry_after;
pub mod runtime;
mod schedulers_view;
pub mod status;
pub mod watch;

pub use access::Access;
pub use api::{Api, Changes, WriteResult};
pub use client::{client, describe, is_forbidden, retries};
pub use pod::reduce_pod;
pub use read_retries::ReadRetries;
pub use reconcile::{GATHER, Outcome, Reconciler, reconcile_loop};
pub use schedulers_view::{SchedulersView, allocatable_of, count_of};
