//! One visit to the API server, for all the checks that need it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::Request;
use hyper::header::DATE;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::jiff::fmt::rfc2822;
use kube::api::{ListParams, PostParams};
use kube::client::{Body, ConfigExt};
use kube::{Api, Client, Config};
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsConnector;

use super::no_answer;
use npu_agent_api::describe;
use npu_agent_engine::clock::unix_time;
use npu_agent_cluster::{POLICY, host, job_files, node_info};
use crate::config::{Program, Settings};
use npu_agent_mindcluster::device_info::{NAME_PREFIX, NAMESPACE};

#[derive(Default)]
pub struct Visit {
    pub config: Option<Config>,
    /// Absent without a node name, where the agent does not use the API server.
    pub answers: Option<Result<Answers, String>>,
}

pub struct Answers {
    /// How many seconds our clock is ahead at least. Absent without a `Date` header.
    pub clock_ahead: Option<i64>,
    pub node: Result<Option<Node>, String>,
    pub reviews: Result<Vec<(ResourceAttributes, bool)>, String>,
    pub certificate: Option<CertificateDer<'static>>,
}

impl Visit {
    pub fn failed(why: String) -> Self {
        Self { config: None, answers: Some(Err(why)) }
    }

    pub fn answered(&self) -> Option<&Answers> {
        self.answers.as_ref()?.as_ref().ok()
    }
}

pub async fn visit(settings: &Settings) -> Visit {
    let Some(node) = &settings.node_name else { return Visit::default() };
    match Config::infer().await {
        Ok(mut config) => {
            config.default_retry = false;
            Visit { answers: Some(ask(&config, settings, node).await), config: Some(config) }
        }
        Err(error) => Visit::failed(format!("no cluster access: {error}")),
    }
}

async fn ask(config: &Config, settings: &Settings, node: &str) -> Result<Answers, String> {
    let deadline = (Instant::now() + settings.answer_timeout, settings.answer_timeout);
    let client = Client::try_from(config.clone()).map_err(|error| describe(&error))?;
    let clock_ahead = within(deadline, greet(&client)).await?;
    let find_node = async {
        let nodes = Api::<Node>::all(client.clone());
        if settings.program == Program::DevicePlugin {
            return Ok(nodes.get_opt(node).await?);
        }
        let ours = ListParams::default().fields(&format!("metadata.name={node}"));
        Ok(nodes.list(&ours).await?.items.pop())
    };
    let (node, reviews, certificate) = tokio::join!(
        within(deadline, find_node),
        within(deadline, review(&client, needs(settings, node))),
        within(deadline, serving_certificate(config)),
    );
    Ok(Answers { clock_ahead, node, reviews, certificate: certificate.ok().flatten() })
}

async fn within<T>(
    (deadline, limit): (Instant, Duration),
    work: impl Future<Output = Result<T>>,
) -> Result<T, String> {
    let outcome = timeout_at(deadline, work).await.map_err(|_| no_answer(limit))?;
    outcome.map_err(|error| describe(error.as_ref()))
}

/// Proves the connection and our credentials, and compares clocks.
async fn greet(client: &Client) -> Result<Option<i64>> {
    let before = unix_time().as_secs().cast_signed();
    let reply = client.send(Request::get("/version").body(Body::empty())?).await?;
    let after = unix_time().as_secs().cast_signed();
    let status = reply.status();
    // The agent does not need this path, so it may well be forbidden.
    anyhow::ensure!(status.is_success() || status == 403, "{status}");
    let date = reply.headers().get(DATE).and_then(|it| rfc2822::parse(it.to_str().ok()?).ok());
    let theirs = date.map(|date| date.timestamp().as_second());
    Ok(theirs.map(|theirs| theirs.clamp(before, after) - theirs))
}

/// Every request that the `cluster` and `dra` modules make under these settings.
fn needs(settings: &Settings, node: &str) -> Vec<ResourceAttributes> {
    let device_info = format!("{NAME_PREFIX}{node}");
    let (mindcluster, volcano) = (settings.mindcluster, settings.volcano);
    let polls = settings.program == Program::DevicePlugin;
    let job_files = job_files::parents(&settings.job_files_root).iter().any(|it| it.is_dir());
    const WATCH: &[&str] = &["list", "watch"];
    let policy =
        POLICY.map(|(space, name, _)| (mindcluster, WATCH, "configmaps", Some(space), Some(name)));
    let rules: [(_, &[_], _, _, Option<&str>); 11] = [
        (true, if polls { &["get"] } else { WATCH }, "nodes", None, Some(node)),
        (true, &["patch"], "nodes", None, Some(node)),
        (true, &["patch"], "nodes/status", None, Some(node)),
        (true, WATCH, "pods", None, None),
        (true, &["create"], "events", None, None),
        (volcano, &["get"], "pods", None, None),
        (mindcluster, &["patch"], "pods", None, None),
        (mindcluster && job_files, WATCH, "configmaps", None, None),
        (mindcluster, WATCH, "configmaps", Some(NAMESPACE), Some(&device_info)),
        (mindcluster, &["create"], "configmaps", Some(NAMESPACE), None),
        (mindcluster, &["update"], "configmaps", Some(NAMESPACE), Some(&device_info)),
    ];
    let claims: [(_, &[_], _, _, _); 2] = [
        (settings.dra, &["list", "watch", "create", "update"], "resourceslices", None, None),
        (settings.dra, &["get"], "resourceclaims", None, None),
    ];
    let (publishes, node_info) = (mindcluster && settings.host_health, node_info::name(node));
    let (space, levels, _) = host::POLICY;
    let host: [(_, &[_], _, _, _); 3] = [
        (publishes, WATCH, "configmaps", Some(space), Some(levels)),
        (publishes, &["create"], "configmaps", Some(space), None),
        (
            publishes,
            &["list", "watch", "update", "delete"],
            "configmaps",
            Some(space),
            Some(&*node_info),
        ),
    ];
    let rules = rules.into_iter().chain(policy).chain(host).map(|rule| (None, rule));
    let rules = rules.chain(claims.map(|rule| (Some("resource.k8s.io"), rule)));
    let mut needs = Vec::new();
    for (group, (_, verbs, path, namespace, name)) in rules.filter(|(_, rule)| rule.0) {
        needs.extend(verbs.iter().map(|&verb| ResourceAttributes {
            group: group.map(Into::into),
            verb: Some(verb.into()),
            resource: path.split('/').next().map(Into::into),
            subresource: path.split('/').nth(1).map(Into::into),
            namespace: namespace.map(Into::into),
            name: name.map(Into::into),
            ..ResourceAttributes::default()
        }));
    }
    needs
}

/// The API server stores no review.
async fn review(
    client: &Client,
    needs: Vec<ResourceAttributes>,
) -> Result<Vec<(ResourceAttributes, bool)>> {
    let mut reviews = JoinSet::new();
    for need in needs {
        let api = Api::all(client.clone());
        reviews.spawn(async move {
            let mut review = SelfSubjectAccessReview::default();
            review.spec.resource_attributes = Some(need.clone());
            let status = api.create(&PostParams::default(), &review).await?.status;
            Ok((need, status.is_some_and(|status| status.allowed)))
        });
    }
    reviews.join_all().await.into_iter().collect()
}

/// `kube` does not show it, so this takes a handshake of its own.
async fn serving_certificate(config: &Config) -> Result<Option<CertificateDer<'static>>> {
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
