//! Metrics and probes. Nothing here changes anything.

mod connection;
mod crowd;
pub mod metrics;
mod page;
mod server;
mod tls;

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
pub use server::bind;
pub use tls::Tls;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::config::{HealthPort, Settings};
use npu_agent_engine::EngineHandle;
use npu_agent_engine::NodeReader;

const PING_LIMIT: Duration = Duration::from_secs(2);

/// The running agent, or else what it is waiting for.
type Phase = watch::Receiver<Result<(EngineHandle, NodeReader), String>>;

pub async fn serve(listener: TcpListener, tls: Option<Tls>, phase: Phase) -> Result<()> {
    let routes = Router::new()
        .route("/", get(page::show))
        .route("/metrics", get(scrape))
        .route("/readyz", get(ready))
        .route("/healthz", get(live));
    server::run(listener, tls, routes.with_state(phase)).await
}

/// Binds at once. The future answers `GET /` as `/healthz` does.
pub fn health_port(
    port: &HealthPort,
    settings: &Settings,
    phase: Phase,
) -> Result<impl Future<Output = Result<()>> + use<>> {
    let tls = Tls::load(&Settings {
        tls_cert_file: port.cert_file.clone(),
        tls_key_file: port.key_file.clone(),
        tls_client_ca_file: None,
        ..settings.clone()
    })?;
    let listener = bind(port.address).or_else(|error| match port.address.ip().is_unspecified() {
        // Every interface, on a kernel without IPv6.
        true => bind((Ipv4Addr::UNSPECIFIED, port.address.port()).into()),
        false => Err(error),
    });
    let listener = listener.with_context(|| format!("cannot listen on {}", port.address))?;
    tracing::info!(healthz = %listener.local_addr()?, "answering probes");
    Ok(server::run(listener, tls, Router::new().route("/", get(live)).with_state(phase)))
}

async fn scrape(State(phase): State<Phase>) -> Response {
    match phase.borrow().as_ref().map(|(_, reader)| metrics::render(reader)) {
        Ok(page) => ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], page).into_response(),
        Err(waiting) => (StatusCode::SERVICE_UNAVAILABLE, waiting.clone()).into_response(),
    }
}

async fn ready(State(phase): State<Phase>) -> (StatusCode, String) {
    let problems = phase
        .borrow()
        .as_ref()
        .map_or_else(|waiting| vec![waiting.clone()], |(_, reader)| reader.not_ready());
    match problems.as_slice() {
        [] => (StatusCode::OK, "ok\n".to_owned()),
        problems => (StatusCode::SERVICE_UNAVAILABLE, problems.join("\n") + "\n"),
    }
}

/// A bad driver does not fail this, since restarting the agent would not mend it.
async fn live(State(phase): State<Phase>) -> (StatusCode, &'static str) {
    let engine = phase.borrow().as_ref().ok().map(|(engine, _)| engine.clone());
    match engine {
        Some(engine)
            if !tokio::time::timeout(PING_LIMIT, engine.ping()).await.is_ok_and(|it| it.is_ok()) =>
        {
            (StatusCode::SERVICE_UNAVAILABLE, "the core is not taking inputs\n")
        }
        _ => (StatusCode::OK, "ok\n"),
    }
}
