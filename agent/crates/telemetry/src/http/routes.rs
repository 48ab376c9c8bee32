//! The answer to each path.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use prometheus::TEXT_FORMAT;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::phase::AgentPhase;
use super::server;
use super::tls::Tls;
use crate::status::Status;
use crate::{metrics, page};

const PING_LIMIT: Duration = Duration::from_secs(2);

type PhaseReceiver = watch::Receiver<AgentPhase>;

#[derive(Clone)]
struct ScrapeState {
    phase: PhaseReceiver,
    /// Held while a scrape is encoded, so that any number of clients cost one thread and one copy
    /// of the readings.
    turn: Arc<Mutex<()>>,
}

pub async fn serve(
    listener: TcpListener,
    tls: Option<Tls>,
    phase: watch::Receiver<AgentPhase>,
) -> Result<()> {
    let scrape_state = ScrapeState { phase: phase.clone(), turn: Arc::default() };
    let routes = Router::new()
        .route("/", get(web_page))
        .route("/metrics", get(scrape).with_state(scrape_state))
        .route("/readyz", get(readiness))
        .route("/healthz", get(liveness));
    server::run(listener, tls, routes.with_state(phase)).await
}

async fn web_page(State(phase): State<PhaseReceiver>) -> Response {
    let document = match &*phase.borrow() {
        AgentPhase::Running(_, reader) => page::running(&Status::gather(reader)),
        AgentPhase::Waiting(why) => page::waiting(why),
    };
    let headers = [
        (header::CONTENT_SECURITY_POLICY, page::SECURITY_POLICY.as_str()),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, Html(document.into_string())).into_response()
}

/// The runtime has one thread, which also decides health, so another thread does the encoding.
async fn scrape(State(state): State<ScrapeState>) -> Response {
    let turn = state.turn.lock_owned().await;
    let encode = match &*state.phase.borrow() {
        AgentPhase::Running(_, reader) => metrics::prepare(reader),
        AgentPhase::Waiting(why) => {
            return (StatusCode::SERVICE_UNAVAILABLE, why.clone()).into_response();
        }
    };
    // The job owns the lock, since it runs to its end even if the client goes away.
    let job = spawn_blocking(move || {
        let text = encode();
        drop(turn);
        text
    });
    match job.await {
        Ok(text) => ([(header::CONTENT_TYPE, TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn readiness(State(phase): State<PhaseReceiver>) -> (StatusCode, String) {
    let problems = match &*phase.borrow() {
        AgentPhase::Running(_, reader) => reader.not_ready(),
        AgentPhase::Waiting(why) => vec![why.clone()],
    };
    if problems.is_empty() {
        (StatusCode::OK, "ok\n".to_owned())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, problems.join("\n") + "\n")
    }
}

/// A broken driver does not fail this check, since restarting the agent would not repair it.
pub async fn liveness(State(phase): State<PhaseReceiver>) -> (StatusCode, &'static str) {
    const ALIVE: (StatusCode, &str) = (StatusCode::OK, "ok\n");
    let engine = match &*phase.borrow() {
        AgentPhase::Running(engine, _) => engine.clone(),
        AgentPhase::Waiting(_) => return ALIVE,
    };
    match timeout(PING_LIMIT, engine.ping()).await {
        Ok(Ok(_)) => ALIVE,
        _ => (StatusCode::SERVICE_UNAVAILABLE, "the core is not taking inputs\n"),
    }
}
