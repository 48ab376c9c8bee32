//! Creates our own client of the API server, and describes its errors.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use hyper::body::Incoming;
use hyper::{Response, Uri};
use hyper_rustls::{
    DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, ResolveServerName,
};
use hyper_util::client::legacy::Builder;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::{Client, Config};
use npu_agent_engine::Backoff;
use rustls::CertificateError;
use rustls::pki_types::ServerName;
use tokio::time::timeout;
use tower::{BoxError, ServiceBuilder, ServiceExt};

use crate::access::Access;
use crate::liveness::Liveness;
use crate::retry_after::RetryAfter;
use crate::status::FORBIDDEN;

pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const TIMED_OUT: &str = "no answer within 10s";

/// A client for a command that ends.
pub async fn client() -> Result<Client> {
    Access::default().client().await
}

/// A client that makes its own connections to the API server.
pub(crate) struct DirectClient {
    pub client: Client,
    connector: HttpsConnector<HttpConnector>,
    server: Uri,
    /// The kubeconfig has something that kube handles less well than kubectl.
    is_partly_supported: bool,
}

impl DirectClient {
    /// Whether kubectl may get through where this client would not. It makes one TLS handshake,
    /// since rustls refuses some certificates that Go accepts, such as one that is its own CA.
    pub async fn has_doubts(&self, limit: Duration) -> bool {
        if self.is_partly_supported {
            return true;
        }
        if self.server.scheme_str() != Some("https") {
            return ["HTTP_PROXY", "http_proxy"].iter().any(|name| env::var_os(name).is_some());
        }
        let handshake = timeout(limit, self.connector.clone().oneshot(self.server.clone())).await;
        matches!(handshake, Ok(Err(error)) if may_pass_with_go(&*error))
    }
}

fn may_pass_with_go(error: &(dyn Error + 'static)) -> bool {
    if let Some(wrapped) = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        return may_pass_with_go(wrapped);
    }
    error.downcast_ref::<rustls::Error>().is_some_and(|refusal| {
        !matches!(
            refusal,
            rustls::Error::InvalidCertificate(CertificateError::ExpiredContext { .. })
        )
    })
}

/// Kube's own client speaks only HTTP/1.1, and so cannot ping. This one also leaves out kube's
/// retries: each writer has a back-off of its own, and tries again with newer data.
pub(crate) fn direct_client(
    config: Config,
    liveness: Liveness,
    retry_after: &RetryAfter,
) -> Result<DirectClient> {
    ensure!(
        config.proxy_url.is_none(),
        "the API server cannot be reached through a proxy: unset HTTPS_PROXY, or proxy-url in the kubeconfig"
    );
    let server = config.cluster_url.clone();
    ensure!(server.scheme().is_some(), "the server {server} must start with https://");
    // Kube renews no OIDC token, and takes the line feed in a token file for part of the token.
    let is_partly_supported =
        config.auth_info.auth_provider.is_some() || config.auth_info.token_file.is_some();
    let connector = connector(&config)?;
    let http = Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(liveness.quiet)
        .http2_keep_alive_timeout(liveness.grace)
        .http2_keep_alive_while_idle(true)
        // The pool would count an HTTP/2 connection that only carries watches as idle.
        .pool_idle_timeout(None)
        // Each idle HTTP/1.1 connection that has died costs one request its time limit.
        .pool_max_idle_per_host(1)
        .build(connector.clone());
    let retry_after = retry_after.clone();
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_response(move |response: Response<Incoming>| {
            liveness.note_response(response.version());
            retry_after.note_response(&response);
            response
        })
        .map_err(BoxError::from)
        .service(http);
    let client = Client::new(service, config.default_namespace);
    Ok(DirectClient { client, connector, server, is_partly_supported })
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

/// Whether the role, or an admission policy, forbids the request. An API server that has just
/// started forbids everything until it has read the roles.
pub fn is_forbidden(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == FORBIDDEN)
}

/// The back-off after a failed write. Watches use [`crate::ReadRetries`].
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
