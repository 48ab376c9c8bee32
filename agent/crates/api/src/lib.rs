//! Clients of the Kubernetes API server and of kubelet's pod-resources API, and the loop that
//! reconciles objects in the API server.
//!
//! This crate is internal to npu-agent, and has no stable interface.

mod api;
mod client;
mod list_watch;
mod liveness;
mod pod;
pub mod pod_resources;
mod reconcile;
pub mod watch;

pub use api::{Api, Changes, WriteResult};
pub use client::{client, describe, retries};
pub use pod::reduce_pod;
pub use reconcile::{GATHER, Outcome, Reconciler, reconcile_loop};
