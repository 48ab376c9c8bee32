//! Metrics and probes. Nothing here changes anything.

mod connection;
mod crowd;
mod metrics;
mod page;
mod server;
mod tls;

use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
pub use server::bind;
pub use tls::Tls;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::engine::Inbox;
use crate::views::Views;

const PING_LIMIT: Duration = Duration::from_secs(2);

/// The running agent, or else what it is waiting for.
type Phase = watch::Receiver<Result<(Inbox, Views), String>>;

pub async fn serve(listener: TcpListener, tls: Option<Tls>, phase: Phase) -> Result<()> {
    let routes = Router::new()
        .route("/", get(page::show))
        .route("/metrics", get(scrape))
        .route("/readyz", get(ready))
        .route("/healthz", get(live));
    server::run(listener, tls, routes.with_state(phase)).await
}

async fn scrape(State(phase): State<Phase>) -> Response {
    match phase.borrow().as_ref().map(|(_, views)| metrics::render(views)) {
        Ok(Ok(page)) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], page).into_response(),
        Ok(Err(error)) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
        Err(waiting) => (StatusCode::SERVICE_UNAVAILABLE, waiting.clone()).into_response(),
    }
}

async fn ready(State(phase): State<Phase>) -> (StatusCode, String) {
    let problems = phase
        .borrow()
        .as_ref()
        .map_or_else(|waiting| vec![waiting.clone()], |(_, views)| views.not_ready());
    match problems.as_slice() {
        [] => (StatusCode::OK, "ok\n".to_owned()),
        problems => (StatusCode::SERVICE_UNAVAILABLE, problems.join("\n") + "\n"),
    }
}

/// A bad driver does not fail this, since restarting the agent would not mend it.
async fn live(State(phase): State<Phase>) -> (StatusCode, &'static str) {
    let inbox = phase.borrow().as_ref().ok().map(|(inbox, _)| inbox.clone());
    match inbox {
        Some(inbox)
            if !tokio::time::timeout(PING_LIMIT, inbox.ping()).await.is_ok_and(|it| it.is_ok()) =>
        {
            (StatusCode::SERVICE_UNAVAILABLE, "the core is not taking inputs\n")
        }
        _ => (StatusCode::OK, "ok\n"),
    }
}
