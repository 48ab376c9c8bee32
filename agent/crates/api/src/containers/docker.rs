//! Docker's Engine API. Paths name no version, so each daemon answers in its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail, ensure};
use hyper::body::Bytes;
use hyper::{Method, StatusCode};
use npu_agent_model::{
    ContainerKey, HostContainer, OrderOutcome, RestartPolicy, RuntimeKind, StopObstacle,
};
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::net::UnixStream;

use super::host::HostFiles;
use super::{MAX_CONTAINERS, POD_LABEL, http, shown, stop_grace};

const SWARM_LABEL: &str = "com.docker.swarm.task.id";
const MAX_ID_BYTES: usize = 128;
const MAX_TIME_BYTES: usize = 64;

pub struct Docker {
    /// The path on the host.
    socket: PathBuf,
    located: PathBuf,
    host: HostFiles,
}

impl Docker {
    pub async fn new(socket: &Path, host: &HostFiles) -> Result<Self> {
        let located = host.locate(socket).await?;
        Ok(Self { socket: socket.to_owned(), located, host: host.clone() })
    }

    /// A gRPC server does not understand the question, and closes the connection.
    pub async fn is_served(&self) -> Result<bool> {
        let stream = UnixStream::connect(&self.located).await?;
        Ok(http::request(stream, Method::GET, "/_ping").await.is_ok())
    }

    async fn request(&self, method: Method, path: &str) -> Result<(StatusCode, Bytes)> {
        http::request(UnixStream::connect(&self.located).await?, method, path).await
    }

    pub async fn list(&self, tracked: &[&ContainerKey]) -> Result<Vec<HostContainer>> {
        let (status, body) = self.request(Method::GET, "/containers/json").await?;
        ensure!(status == StatusCode::OK, refusal(status, &body));
        let running: Vec<Listed> =
            serde_json::from_slice(&body).context("its list is malformed")?;
        ensure!(running.len() <= MAX_CONTAINERS, "it runs over {MAX_CONTAINERS} containers");
        let mut ids: Vec<_> =
            running.iter().map(|it| &it.id).chain(tracked.iter().map(|it| &it.id)).collect();
        ids.sort();
        ids.dedup();
        let mut containers = Vec::new();
        for id in ids {
            containers.extend(self.inspect(id).await?);
        }
        let began = |it: &HostContainer| humantime::parse_rfc3339(it.run.as_deref()?).ok();
        containers.sort_by_key(began);
        Ok(containers)
    }

    /// `None` if there is no such container.
    pub async fn inspect(&self, id: &str) -> Result<Option<HostContainer>> {
        let (status, body) = self.request(Method::GET, &path(id, "json")?).await?;
        if status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        ensure!(status == StatusCode::OK, refusal(status, &body));
        // The parser's error could quote the environment, which may hold secrets.
        let Ok(details) = serde_json::from_slice::<Details>(&body) else {
            bail!("its description of {id} is malformed");
        };
        // Docker also finds a container by its name, and a name may look like an id.
        if details.id != id {
            return Ok(None);
        }
        let is_own = details.state.running && self.host.is_own(id, details.state.pid).await?;
        Ok(Some(self.describe(details, is_own)))
    }

    fn describe(&self, details: Details, is_own: bool) -> HostContainer {
        let Details { id, name, state, config, host_config } = details;
        let labels = config.labels.unwrap_or_default();
        let obstacles = [
            (is_own, StopObstacle::Own),
            (host_config.auto_remove, StopObstacle::AutoRemove),
            (state.paused, StopObstacle::Paused),
            (labels.contains_key(SWARM_LABEL), StopObstacle::Swarm),
        ];
        let nodes = host_config.devices.filter(|_| !host_config.privileged).into_iter().flatten();
        let devices =
            self.host.devices(nodes.map(|it| it.path_on_host), &config.env.unwrap_or_default());
        let requests = host_config.device_requests.into_iter().flatten();
        let cdi = requests.filter(|request| request.driver == "cdi");
        HostContainer {
            key: ContainerKey {
                runtime: RuntimeKind::Docker,
                socket: self.socket.clone(),
                id,
                ..ContainerKey::default()
            },
            name: shown(name.trim_start_matches('/')),
            running: state.running,
            ended_unix_ms: unix_ms(&state.finished_at),
            run: Some(state.started_at.chars().take(MAX_TIME_BYTES).collect()),
            restart: match host_config.restart_policy.name.as_str() {
                "" | "no" => RestartPolicy::None,
                _ => RestartPolicy::Active,
            },
            stop_grace: stop_grace(config.stop_timeout),
            obstacle: obstacles.into_iter().find_map(|(applies, why)| applies.then_some(why)),
            kubernetes: labels.contains_key(POD_LABEL),
            nodes: devices.nodes,
            numbers: devices.numbers,
            cdi_devices: cdi.flat_map(|request| request.device_ids.unwrap_or_default()).collect(),
            ..HostContainer::default()
        }
    }

    /// Docker does not apply the restart policy to a container that was stopped through its API.
    pub async fn stop(&self, container: &HostContainer) -> Result<OrderOutcome> {
        self.post(container, &format!("stop?t={}", container.stop_grace.as_secs())).await
    }

    pub async fn start(&self, container: &HostContainer) -> Result<OrderOutcome> {
        self.post(container, "start").await
    }

    async fn post(&self, container: &HostContainer, action: &str) -> Result<OrderOutcome> {
        match self.request(Method::POST, &path(&container.key.id, action)?).await? {
            (StatusCode::NO_CONTENT, _) => Ok(OrderOutcome::Done),
            (StatusCode::NOT_MODIFIED, _) => Ok(OrderOutcome::Skipped),
            (status, body) => bail!(refusal(status, &body)),
        }
    }
}

fn path(id: &str, action: &str) -> Result<String> {
    let is_id =
        (1..=MAX_ID_BYTES).contains(&id.len()) && id.bytes().all(|it| it.is_ascii_hexdigit());
    ensure!(is_id, "a container's id is malformed");
    Ok(format!("/containers/{id}/{action}"))
}

fn refusal(status: StatusCode, body: &[u8]) -> String {
    serde_json::from_slice::<Refusal>(body).map_or_else(|_| status.to_string(), |it| it.message)
}

/// `None` for the year 1, which is Docker's "never".
fn unix_ms(time: &str) -> Option<u64> {
    let since_epoch = humantime::parse_rfc3339(time).ok()?.duration_since(UNIX_EPOCH).ok()?;
    since_epoch.as_millis().try_into().ok()
}

#[derive(Deserialize)]
struct Refusal {
    message: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Details {
    id: String,
    name: String,
    state: State,
    config: Config,
    host_config: HostConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    running: bool,
    paused: bool,
    pid: u32,
    started_at: String,
    finished_at: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Config {
    env: Option<Vec<String>>,
    labels: Option<BTreeMap<String, IgnoredAny>>,
    stop_timeout: Option<i64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HostConfig {
    auto_remove: bool,
    privileged: bool,
    restart_policy: Policy,
    devices: Option<Vec<DeviceMapping>>,
    device_requests: Option<Vec<DeviceRequest>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Policy {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DeviceMapping {
    path_on_host: PathBuf,
}

#[derive(Deserialize)]
struct DeviceRequest {
    #[serde(rename = "Driver")]
    driver: String,
    #[serde(rename = "DeviceIDs")]
    device_ids: Option<Vec<String>>,
}
