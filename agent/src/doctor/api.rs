//! Asks the API server everything that the checks need, once.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hyper::header::DATE;
use hyper::{Request, StatusCode};
use k8s_openapi::api::core::v1::{Node, NodeSystemInfo};
use k8s_openapi::jiff::fmt::rfc2822;
use kube::api::ListParams;
use kube::client::{Body, ConfigExt};
use kube::{Api, Client, Config};
use npu_agent_api::{Access, describe};
use npu_agent_cluster::permit::slots::Slots;
use npu_agent_engine::clock::unix_time;
use npu_agent_model::{Program, abridged};
use rustls::pki_types::{CertificateDer, ServerName};
use thiserror::Error;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsConnector;

use super::access::{Review, review_access};
use super::clusterd::{self, Clusterd};
use super::confinement::{self, Confinement};
use super::slots;
use super::timed_task::TaskError;
use crate::config::Settings;

#[derive(Debug, Error)]
pub enum ApiError {
    #[error("{0}")]
    NoAccess(String),
    /// The server's own words, or else the root cause.
    #[error("{0}")]
    Request(String),
    #[error(transparent)]
    Task(#[from] TaskError),
}

#[derive(Default)]
pub struct ApiEvidence {
    pub config: Option<Config>,
    /// `None` without a node name, since the agent then does not use the API server.
    pub answers: Option<Result<Answers, ApiError>>,
}

pub struct Answers {
    /// Our clock is ahead of the server's by at least this many seconds, or behind if negative.
    /// `None` if the server sent no `Date` header.
    pub clock_ahead: Option<i64>,
    pub node: Result<Option<Node>, ApiError>,
    pub reviews: Result<Vec<Review>, ApiError>,
    pub certificate: Option<CertificateDer<'static>>,
    /// It is looked for only with `volcano`.
    pub clusterd: Option<Clusterd>,
    /// Like the next, it is `None` if the settings make the question needless.
    pub slots: Option<Result<Slots, ApiError>>,
    pub confinement: Option<Result<Confinement, ApiError>>,
}

impl ApiEvidence {
    pub async fn gather(settings: &Settings, access: &Access) -> Self {
        let Some(node) = &settings.node_name else { return Self::default() };
        // Kubectl may get through with a configuration that cannot be read here.
        let config = access.config().await.ok();
        let answers = ask(access, config.as_ref(), settings, node).await;
        Self { config, answers: Some(answers) }
    }

    pub fn failed(error: ApiError) -> Self {
        Self { config: None, answers: Some(Err(error)) }
    }

    /// The answers, if the server was reached.
    pub fn answered(&self) -> Option<&Answers> {
        self.answers.as_ref()?.as_ref().ok()
    }

    /// What kubelet reports about itself and its runtime, if the node was read.
    pub fn node_info(&self) -> Option<&NodeSystemInfo> {
        self.answered()?.node.as_ref().ok()?.as_ref()?.status.as_ref()?.node_info.as_ref()
    }
}

/// One deadline that several requests share.
struct Deadline {
    at: Instant,
    limit: Duration,
}

impl Deadline {
    fn after(limit: Duration) -> Self {
        Self { at: Instant::now() + limit, limit }
    }

    async fn run<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T, ApiError> {
        match timeout_at(self.at, request).await {
            Ok(outcome) => outcome.map_err(|error| ApiError::Request(describe(error.as_ref()))),
            Err(_) => Err(TaskError::Timeout(self.limit).into()),
        }
    }
}

async fn ask(
    access: &Access,
    config: Option<&Config>,
    settings: &Settings,
    node: &str,
) -> Result<Answers, ApiError> {
    let deadline = Deadline::after(settings.answer_timeout);
    let client = deadline.run(async { Ok(access.client().await) }).await?;
    let client = client.map_err(|error| ApiError::NoAccess(format!("{error:#}")))?;
    let clock_ahead = deadline.run(compare_clocks(&client)).await?;
    let find_clusterd = async {
        if !settings.volcano {
            return None;
        }
        let runs = deadline.run(clusterd::runs(&client)).await;
        Some(Clusterd { runs, has_rule: deadline.run(clusterd::has_rule(&client)).await })
    };
    let read_slots = async {
        if !slots::are_needed(settings) {
            return None;
        }
        Some(deadline.run(slots::read(&client, settings)).await)
    };
    let try_rights = async {
        if !confinement::is_of_interest(settings) {
            return None;
        }
        Some(deadline.run(confinement::try_rights(&client, settings, node)).await)
    };
    let (node, reviews, certificate, clusterd, slots, confinement) = tokio::join!(
        deadline.run(find_node(&client, node, settings.program)),
        deadline.run(async { Ok(review_access(&client, settings, node).await?) }),
        deadline.run(serving_certificate(config)),
        find_clusterd,
        read_slots,
        try_rights,
    );
    let certificate = certificate.ok().flatten();
    Ok(Answers { clock_ahead, node, reviews, certificate, clusterd, slots, confinement })
}

/// This is the first request, so it also tests the connection and our credentials.
async fn compare_clocks(client: &Client) -> Result<Option<i64>> {
    let before = unix_time().as_secs().cast_signed();
    let reply = client.send(Request::get("/version").body(Body::empty())?).await?;
    let after = unix_time().as_secs().cast_signed();
    let status = reply.status();
    if status.is_server_error() {
        // This is also how kubectl passes on its failure to connect.
        let body = reply.into_body().collect_bytes().await?;
        bail!("{status}: {}", abridged(String::from_utf8_lossy(&body).trim()));
    }
    // The agent does not need this path, so it may well be forbidden.
    ensure!(status.is_success() || status == StatusCode::FORBIDDEN, "{status}");
    let header = reply.headers().get(DATE).and_then(|header| header.to_str().ok());
    let Some(date) = header.and_then(|header| rfc2822::parse(header).ok()) else { return Ok(None) };
    let server_time = date.timestamp().as_second();
    // The server read its clock at some time during the request. Assume the closest one.
    Ok(Some(server_time.clamp(before, after) - server_time))
}

/// Reads the node with the verb that the agent itself would use.
async fn find_node(client: &Client, name: &str, program: Program) -> Result<Option<Node>> {
    let nodes = Api::<Node>::all(client.clone());
    if program == Program::DevicePlugin {
        return Ok(nodes.get_opt(name).await?);
    }
    let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
    Ok(nodes.list(&by_name).await?.items.pop())
}

/// `kube` does not expose the server's certificate, so this makes a TLS connection of its own.
async fn serving_certificate(config: Option<&Config>) -> Result<Option<CertificateDer<'static>>> {
    let Some(config) = config else { return Ok(None) };
    let url = &config.cluster_url;
    if url.scheme_str() != Some("https") || config.proxy_url.is_some() {
        return Ok(None);
    }
    let host = url.host().context("no host")?.trim_matches(['[', ']']);
    let name = ServerName::try_from(config.tls_server_name.as_deref().unwrap_or(host).to_owned())?;
    let stream = TcpStream::connect((host, url.port_u16().unwrap_or(443))).await?;
    let connector = TlsConnector::from(Arc::new(config.rustls_client_config()?));
    let stream = connector.connect(name, stream).await?;
    Ok(stream.get_ref().1.peer_certificates().and_then(|chain| chain.first().cloned()))
}
