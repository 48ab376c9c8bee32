//! The HTTP server for the web page, the metrics and kubelet's probes.

mod connection;
mod encoding;
mod health_port;
mod limiter;
mod pages;
mod phase;
mod routes;
mod server;
mod tls;

pub use health_port::{HealthPort, health_port};
pub use phase::AgentPhase;
pub use routes::serve;
pub use server::bind;
pub use tls::{Tls, TlsConfig};
