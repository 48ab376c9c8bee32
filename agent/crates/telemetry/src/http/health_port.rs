//! A second listener that only answers liveness probes.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::routing::get;
use tokio::sync::watch;
use tracing::info;

use super::phase::AgentPhase;
use super::routes::liveness;
use super::server::{self, bind};
use super::tls::{Tls, TlsConfig};

/// The port that the vendor's manifests probe.
#[derive(Clone, Debug)]
pub struct HealthPort {
    pub address: SocketAddr,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

/// Binds the port at once, and returns a future that answers `GET /` as `/healthz` does.
/// `reload_interval` is as in [`TlsConfig`].
pub fn health_port(
    port: &HealthPort,
    reload_interval: Duration,
    phase: watch::Receiver<AgentPhase>,
) -> Result<impl Future<Output = Result<()>> + use<>> {
    let tls = Tls::load(&TlsConfig {
        cert_file: port.cert_file.clone(),
        key_file: port.key_file.clone(),
        client_ca_file: None,
        reload_interval,
    })?;
    let listener =
        bind(port.address).with_context(|| format!("cannot listen on {}", port.address))?;
    info!(healthz = %listener.local_addr()?, "answering probes");
    let routes = Router::new().route("/", get(liveness)).with_state(phase);
    Ok(server::run(listener, tls, routes))
}
