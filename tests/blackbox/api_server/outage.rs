//! Outages of the API server, and a record of when its requests arrived.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use tokio::sync::watch;

#[derive(Clone, Copy, PartialEq)]
pub enum Outage {
    /// Every request gets 503.
    Down,
    /// Every request gets 429, with this many seconds in `Retry-After`.
    Overloaded(u64),
    /// Writes work. Reads get no answer until the outage changes, and then 503.
    ReadsHang,
    /// Reads work. Writes take effect, and are then answered with 504.
    WritesTimeOut,
}

#[derive(Clone, Default)]
pub struct Traffic {
    outage: watch::Sender<Option<Outage>>,
    /// Each request's method and URI.
    arrivals: Arc<Mutex<Vec<(String, Instant)>>>,
    /// Each open watch holds a receiver.
    watches: watch::Sender<()>,
}

impl Traffic {
    /// Every change also fails the requests that are waiting for an answer, such as watches.
    pub fn set_outage(&self, outage: Option<Outage>) {
        self.outage.send_replace(outage);
    }

    pub fn open_watches(&self) -> usize {
        self.watches.receiver_count()
    }

    /// When the requests arrived that have all these words in their method and URI. Watches are
    /// left out.
    pub fn arrivals(&self, words: &[&str]) -> Vec<Instant> {
        let matches = |request: &str| {
            !request.contains("watch=") && words.iter().all(|word| request.contains(word))
        };
        let arrivals = self.arrivals.lock().unwrap();
        arrivals.iter().filter(|(request, _)| matches(request)).map(|(_, time)| *time).collect()
    }

    pub(super) async fn pass(
        &self,
        method: &Method,
        uri: &Uri,
        answer: impl Future<Output = Response>,
    ) -> Response {
        let request = format!("{method} {uri}");
        let _open = request.contains("watch=").then(|| self.watches.subscribe());
        self.arrivals.lock().unwrap().push((request, Instant::now()));
        let mut changes = self.outage.subscribe();
        let outage = *changes.borrow();
        let unavailable = StatusCode::SERVICE_UNAVAILABLE;
        let answer = async {
            match outage {
                Some(Outage::Down) => super::failure(unavailable, "Down").into_response(),
                // The real server's answer is plain text too.
                Some(Outage::Overloaded(seconds)) => {
                    let headers = [("retry-after", seconds.to_string())];
                    (StatusCode::TOO_MANY_REQUESTS, headers, "Too many requests\n").into_response()
                }
                Some(Outage::ReadsHang) if method == Method::GET => std::future::pending().await,
                Some(Outage::WritesTimeOut) if method != Method::GET => {
                    answer.await;
                    super::failure(StatusCode::GATEWAY_TIMEOUT, "Timeout").into_response()
                }
                _ => answer.await,
            }
        };
        tokio::select! {
            response = answer => response,
            _ = changes.changed() => super::failure(unavailable, "Down").into_response(),
        }
    }
}
