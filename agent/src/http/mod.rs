//! Metrics and probes. Nothing here changes anything.

mod metrics;

use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::net::TcpListener;

use crate::engine::Inbox;
use crate::views::Views;

const PING_LIMIT: Duration = Duration::from_secs(2);

pub async fn serve(listener: TcpListener, inbox: Inbox, views: Views) -> Result<()> {
    let routes = Router::new()
        .route("/metrics", get(scrape))
        .route("/readyz", get(ready))
        .with_state(views)
        .route("/healthz", get(live).with_state(inbox));
    Ok(axum::serve(listener, routes).await?)
}

async fn scrape(State(views): State<Views>) -> Response {
    match metrics::render(&views) {
        Ok(page) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], page).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn ready(State(views): State<Views>) -> (StatusCode, String) {
    match views.not_ready().as_slice() {
        [] => (StatusCode::OK, "ok\n".to_owned()),
        problems => (StatusCode::SERVICE_UNAVAILABLE, problems.join("\n") + "\n"),
    }
}

/// A bad driver does not fail this, since restarting the agent would not mend it.
async fn live(State(inbox): State<Inbox>) -> (StatusCode, &'static str) {
    match tokio::time::timeout(PING_LIMIT, inbox.ping()).await {
        Ok(true) => (StatusCode::OK, "ok\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "the core is not taking inputs\n"),
    }
}
