//! Creates a client of the API server, and describes its errors.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hyper::Response;
use hyper::body::Incoming;
use hyper_rustls::{
    DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, ResolveServerName,
};
use hyper_util::client::legacy::Builder;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::{Client, Config};
use npu_agent_engine::Backoff;
use rustls::pki_types::ServerName;
use tower::{BoxError, ServiceBuilder};

use crate::liveness::Liveness;

pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const TIMED_OUT: &str = "no answer within 10s";

/// A client for a command that ends.
pub async fn client() -> Result<Client> {
    client_with(Liveness::default()).await
}

/// Kube's own client speaks only HTTP/1.1, and so cannot ping. This one also leaves out kube's
/// retries: each writer has a back-off of its own, and tries again with newer data.
pub(crate) async fn client_with(liveness: Liveness) -> Result<Client> {
    let config = Config::infer().await.context("no cluster access")?;
    ensure!(
        config.proxy_url.is_none(),
        "the API server cannot be reached through a proxy: unset HTTPS_PROXY, or proxy-url in the kubeconfig"
    );
    let http = Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(liveness.quiet)
        .http2_keep_alive_timeout(liveness.grace)
        .http2_keep_alive_while_idle(true)
        // The pool would count an HTTP/2 connection that only carries watches as idle.
        .pool_idle_timeout(None)
        // Each idle HTTP/1.1 connection that has died costs one request its time limit.
        .pool_max_idle_per_host(1)
        .build(connector(&config)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_response(move |response: Response<Incoming>| {
            liveness.note_response(response.version());
            response
        })
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}

fn connector(config: &Config) -> Result<HttpsConnector<HttpConnector>> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(REQUEST_TIMEOUT));
    // HTTP/2 sends a request's headers and its body apart, and the body must not wait for an ACK.
    tcp.set_nodelay(true);
    let mut tls = config.rustls_client_config()?;
    tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let server_name: Arc<dyn ResolveServerName + Send + Sync> = match &config.tls_server_name {
        Some(name) => {
            let name = ServerName::try_from(name.clone()).context("bad tls-server-name")?;
            Arc::new(FixedServerNameResolver::new(name))
        }
        None => Arc::new(DefaultServerNameResolver::default()),
    };
    Ok(HttpsConnector::new(tcp, tls, false, server_name))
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
