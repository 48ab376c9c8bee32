//! Remembers how long an overloaded API server has asked its clients to wait.
//!
//! Kube's errors leave out the `Retry-After` header, so our client notes it here.

use std::time::Duration;

use hyper::header::RETRY_AFTER;
use hyper::{Response, StatusCode};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::jitter;

/// The API server asks for at most 32 s. A proxy's mistake must not silence a node for hours.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Clones share the time.
#[derive(Clone, Default)]
pub struct RetryAfter(watch::Sender<Option<Instant>>);

impl RetryAfter {
    pub fn note_response<B>(&self, response: &Response<B>) {
        if let Some(wait) = requested_wait(response) {
            let until = Some(Instant::now() + wait);
            self.0.send_modify(|noted| *noted = until.max(*noted));
        }
    }

    /// Waits for the rest of the requested time, and for up to half as long again, since the server
    /// gives every node the same number. Returns at once if no wait is requested.
    pub async fn wait(&self) {
        let until = *self.0.borrow();
        if let Some(rest) = until.and_then(|until| until.checked_duration_since(Instant::now())) {
            sleep(rest + jitter::up_to(rest / 2)).await;
        }
    }
}

/// The header may also hold a date, but the API server never sends one.
fn requested_wait<B>(response: &Response<B>) -> Option<Duration> {
    let overloaded = [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE];
    if !overloaded.contains(&response.status()) {
        return None;
    }
    let seconds = response.headers().get(RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds).min(LONGEST_WAIT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_number_from_an_overloaded_server_counts_and_it_is_capped() {
        for (status, header, expected) in [
            (429, "3", Some(3)),
            (503, "18446744073709551615", Some(60)),
            (200, "3", None),
            (429, "-1", None),
            (429, "Wed, 21 Oct 2015 07:28:00 GMT", None),
        ] {
            let response = Response::builder().status(status).header(RETRY_AFTER, header).body(());
            let wait = requested_wait(&response.unwrap());
            assert_eq!(wait, expected.map(Duration::from_secs), "{status} {header}");
        }
    }
}
