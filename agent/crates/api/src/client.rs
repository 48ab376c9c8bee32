//! Creates a client of the API server, and describes its errors.

use std::error::Error;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::{Client, Config};
use npu_agent_engine::Backoff;

pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const TIMED_OUT: &str = "no answer within 10s";

pub async fn client() -> Result<Client> {
    let mut config = Config::infer().await.context("no cluster access")?;
    // Each writer has a back-off of its own, and tries again with newer data.
    config.default_retry = false;
    Ok(Client::try_from(config)?)
}

/// The back-off after a failed request to the API server.
pub fn retries() -> Backoff {
    Backoff::new(Duration::from_millis(500), Duration::from_secs(20))
}

/// The API server's message if it refused the request, or else the error's root cause.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let mut cause = error;
    loop {
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            return status.message.clone();
        }
        match cause.source() {
            Some(source) => cause = source,
            None => return cause.to_string(),
        }
    }
}
