//! The answer to each path.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use npu_agent_engine::NodeReader;
use npu_agent_history::History;
use npu_agent_model::printable;
use prometheus::TEXT_FORMAT;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;

use super::encoding::Encoding;
use super::limiter::Slot;
use super::pages::SharedPages;
use super::phase::AgentPhase;
use super::server;
use super::tls::Tls;
use crate::page::{Contents, TimelineCache};
use crate::status::Status;
use crate::{metrics, page};

const PING_LIMIT: Duration = Duration::from_secs(2);

type PhaseReceiver = watch::Receiver<AgentPhase>;

/// The state of a path whose answer is large.
struct PageRoute {
    phase: PhaseReceiver,
    plain: SharedPages,
    gzip: SharedPages,
}

impl PageRoute {
    fn new(phase: &PhaseReceiver) -> Arc<Self> {
        let phase = phase.clone();
        Arc::new(Self { phase, plain: SharedPages::default(), gzip: SharedPages::default() })
    }

    /// The error is why the agent has not started yet.
    fn sources(&self) -> Result<(NodeReader, History), String> {
        match &*self.phase.borrow() {
            AgentPhase::Running(_, reader, history) => Ok((reader.clone(), history.clone())),
            AgentPhase::Waiting(why) => Err(printable(why)),
        }
    }

    /// `prepare` is as for [`SharedPages::get`].
    async fn answer<Job>(
        &self,
        connection: Slot,
        encoding: Encoding,
        prepare: impl FnOnce() -> Job,
    ) -> Response
    where
        Job: FnOnce() -> String + Send + 'static,
    {
        let (pages, content_encoding) = match encoding {
            Encoding::Plain => (&self.plain, None),
            Encoding::Gzip => (&self.gzip, Some([(header::CONTENT_ENCODING, "gzip")])),
        };
        let prepare_encoded = || {
            let (render, encode) = (prepare(), encoding.prepare());
            move || encode(render())
        };
        match pages.get(connection, prepare_encoded).await {
            Ok(page) => {
                let vary = [(header::VARY, "accept-encoding")];
                (vary, content_encoding, Body::from(page)).into_response()
            }
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
        }
    }
}

pub async fn serve(
    listener: TcpListener,
    tls: Option<Tls>,
    phase: watch::Receiver<AgentPhase>,
) -> Result<()> {
    let routes = Router::new()
        .route("/", get(web_page).with_state((PageRoute::new(&phase), Arc::default())))
        .route("/metrics", get(scrape).with_state(PageRoute::new(&phase)))
        .route("/readyz", get(readiness))
        .route("/healthz", get(liveness));
    server::run(listener, tls, routes.with_state(phase)).await
}

async fn web_page(
    State((route, timelines)): State<(Arc<PageRoute>, Arc<TimelineCache>)>,
    Extension(connection): Extension<Slot>,
    request_headers: HeaderMap,
) -> Response {
    let timeline = match route.sources() {
        Ok((_, history)) => timelines.get(&history).await,
        Err(_) => Arc::default(),
    };
    let prepare = || {
        let contents = route.sources().map(|(reader, history)| {
            let poll_interval = reader.timing.poll_interval;
            Contents { status: Status::gather(&reader), history, timeline, poll_interval }
        });
        move || match contents {
            Ok(contents) => page::running(&contents).into_string(),
            Err(why) => page::waiting(&why).into_string(),
        }
    };
    let page = route.answer(connection, Encoding::accepted(&request_headers), prepare).await;
    let headers = [
        (header::CONTENT_TYPE, "text/html; charset=utf-8"),
        (header::CONTENT_SECURITY_POLICY, page::SECURITY_POLICY.as_str()),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, page).into_response()
}

async fn scrape(
    State(route): State<Arc<PageRoute>>,
    Extension(connection): Extension<Slot>,
    request_headers: HeaderMap,
) -> Response {
    let reader = match route.sources() {
        Ok((reader, _)) => reader,
        Err(why) => return (StatusCode::SERVICE_UNAVAILABLE, why).into_response(),
    };
    let encoding = Encoding::accepted(&request_headers);
    let page = route.answer(connection, encoding, || metrics::prepare(&reader)).await;
    ([(header::CONTENT_TYPE, TEXT_FORMAT)], page).into_response()
}

async fn readiness(State(phase): State<PhaseReceiver>) -> (StatusCode, String) {
    let problems = match &*phase.borrow() {
        AgentPhase::Running(_, reader, _) => reader.not_ready(),
        AgentPhase::Waiting(why) => vec![why.clone()],
    };
    if problems.is_empty() {
        (StatusCode::OK, "ok\n".to_owned())
    } else {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            problems.iter().map(|why| printable(why) + "\n").collect(),
        )
    }
}

/// A broken driver does not fail this check, since restarting the agent would not repair it.
pub async fn liveness(State(phase): State<PhaseReceiver>) -> (StatusCode, &'static str) {
    const ALIVE: (StatusCode, &str) = (StatusCode::OK, "ok\n");
    let engine = match &*phase.borrow() {
        AgentPhase::Running(engine, ..) => engine.clone(),
        AgentPhase::Waiting(_) => return ALIVE,
    };
    match timeout(PING_LIMIT, engine.ping()).await {
        Ok(Ok(_)) => ALIVE,
        _ => (StatusCode::SERVICE_UNAVAILABLE, "the core is not taking inputs\n"),
    }
}
