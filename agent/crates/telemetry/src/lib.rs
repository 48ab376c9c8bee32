//! What the agent shows of its node: the status, the metrics, the web page, and their HTTP server.
//! Nothing here changes the node.
//!
//! This crate is internal to npu-agent, and has no stable interface.

mod http;
pub mod metrics;
mod page;
#[cfg(test)]
mod state_fuzz;
pub mod status;

pub use http::{AgentPhase, HealthPort, Tls, TlsConfig, bind, health_port, serve};
