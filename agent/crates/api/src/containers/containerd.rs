//! Reads containers through containerd's own API, as `ctr` and nerdctl make them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use npu_agent_model::{
    ContainerKey, HostContainer, RestartPolicy, RuntimeKind, StopObstacle, TaskStreams,
};
use npu_kubelet::containerd::containers_client::ContainersClient;
use npu_kubelet::containerd::namespaces::ListRequest;
use npu_kubelet::containerd::namespaces::namespaces_client::NamespacesClient;
use npu_kubelet::containerd::tasks::tasks_client::TasksClient;
use npu_kubelet::containerd::tasks::{Empty, Task, TaskRequest, TaskState};
use npu_kubelet::containerd::{Container, GetRequest};
use tonic::transport::Channel;
use tonic::{Code, Request, Response, Status};

use super::host::HostFiles;
use super::{MAX_CONTAINERS, POD_LABEL, shown, stop_grace};
use crate::runtime::{MAX_REPLY_BYTES, OciSpec};

/// Docker's containers are stopped through Docker, which would otherwise restart or remove them.
const DOCKER_NAMESPACES: [&str; 2] = ["moby", "plugins.moby"];
/// They have this label in whatever namespace Docker has been given.
const DOCKER_LABEL: &str = "com.docker/engine.bundle.path";
const KUBERNETES_NAMESPACE: &str = "k8s.io";
/// containerd's restart monitor keeps a container in the state that this label names.
pub const RESTART_STATUS: &str = "containerd.io/restart.status";
/// The monitor leaves a container alone if that is no state. With `stopped` it would kill the
/// container at once, and the agent could not tell its own change from an operator's.
pub const SUSPENDED: &str = "suspended-by-npu-agent";
pub const RUNNING: &str = "running";
/// Of the paths and addresses of a task's streams, which are stored.
const MAX_STREAM_BYTES: usize = 4096;

pub struct Containerd {
    /// The path on the host.
    socket: PathBuf,
    pub(super) channel: Channel,
    pub(super) host: HostFiles,
}

pub fn in_namespace<T>(namespace: &str, message: T) -> Result<Request<T>> {
    let mut request = Request::new(message);
    let value = namespace.parse().context("a namespace's name is malformed")?;
    request.metadata_mut().insert("containerd-namespace", value);
    Ok(request)
}

pub fn for_task(namespace: &str, id: &str) -> Result<Request<TaskRequest>> {
    in_namespace(namespace, TaskRequest { container_id: id.to_owned() })
}

pub fn answer<T>(reply: Result<Response<T>, Status>) -> Result<T> {
    reply.map(Response::into_inner).map_err(|status| match status.message() {
        "" => anyhow!(status.code().description()),
        message => anyhow!(message.to_owned()),
    })
}

/// `None` if the call's object does not exist.
pub fn if_found<T>(reply: Result<Response<T>, Status>) -> Result<Option<T>> {
    match reply {
        Err(status) if status.code() == Code::NotFound => Ok(None),
        other => answer(other).map(Some),
    }
}

impl Containerd {
    pub async fn connect(socket: &Path, host: &HostFiles) -> Result<Self> {
        let channel = npu_kubelet::connect(&host.locate(socket).await?).await?;
        Ok(Self { socket: socket.to_owned(), channel, host: host.clone() })
    }

    pub(super) fn tasks(&self) -> TasksClient<Channel> {
        TasksClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    pub(super) fn containers(&self) -> ContainersClient<Channel> {
        ContainersClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    pub(super) async fn container(&self, namespace: &str, id: &str) -> Result<Option<Container>> {
        let request = in_namespace(namespace, GetRequest { id: id.to_owned() })?;
        Ok(if_found(self.containers().get(request).await)?.and_then(|reply| reply.container))
    }

    pub(super) async fn task(&self, namespace: &str, id: &str) -> Result<Option<Task>> {
        Ok(if_found(self.tasks().get(for_task(namespace, id)?).await)?.and_then(|reply| reply.task))
    }

    pub async fn list(&self, tracked: &[&ContainerKey]) -> Result<Vec<HostContainer>> {
        let mut wanted: BTreeSet<_> =
            tracked.iter().map(|key| (key.namespace.clone(), key.id.clone())).collect();
        let listed =
            answer(NamespacesClient::new(self.channel.clone()).list(ListRequest {}).await)?;
        for namespace in listed.namespaces.into_iter().map(|namespace| namespace.name) {
            if !DOCKER_NAMESPACES.contains(&namespace.as_str()) {
                let tasks =
                    answer(self.tasks().list(in_namespace(&namespace, Empty {})?).await)?.tasks;
                wanted.extend(tasks.into_iter().map(|task| (namespace.clone(), task.id)));
                ensure!(wanted.len() <= MAX_CONTAINERS, "it has over {MAX_CONTAINERS} tasks");
            }
        }
        let mut containers = Vec::new();
        for (namespace, id) in wanted {
            containers.extend(self.inspect(&namespace, &id).await?);
        }
        containers.retain(|it| it.running || tracked.contains(&&it.key));
        containers.sort_by(|one, other| one.key.created.cmp(&other.key.created));
        Ok(containers)
    }

    /// `None` if there is no such container, or it is Docker's.
    pub async fn inspect(&self, namespace: &str, id: &str) -> Result<Option<HostContainer>> {
        let found = self.container(namespace, id).await?;
        let Some(container) = found.filter(|it| !it.labels.contains_key(DOCKER_LABEL)) else {
            return Ok(None);
        };
        let task = self.task(namespace, id).await?;
        let mut described = self.describe(namespace, &container, task.as_ref())?;
        if let Some(task) = task.filter(|_| described.running && !described.kubernetes) {
            described.obstacle = self.obstacle(&container, &task).await?;
            // The parser's error could quote the environment, which may hold secrets.
            let spec = serde_json::from_slice::<OciSpec>(&container.spec.unwrap_or_default().json);
            let (nodes, environment) =
                spec.ok().with_context(|| format!("the spec of {id} is malformed"))?.into_parts();
            let devices =
                self.host.devices(self.host.host_paths(nodes).await?.into_iter(), &environment);
            (described.nodes, described.numbers) = (devices.nodes, devices.numbers);
            if task.state() != TaskState::Stopped {
                let listed = if_found(self.tasks().list_pids(for_task(namespace, id)?).await)?;
                described.pids =
                    listed.iter().flat_map(|it| &it.processes).map(|it| it.pid).collect();
            }
        }
        Ok(Some(described))
    }

    fn describe(
        &self,
        namespace: &str,
        container: &Container,
        task: Option<&Task>,
    ) -> Result<HostContainer> {
        let label = |name: &str| container.labels.get(name).map(String::as_str);
        let restart = match label(RESTART_STATUS) {
            Some(RUNNING) => RestartPolicy::Active,
            Some(SUSPENDED) => RestartPolicy::Suspended,
            Some("stopped") => RestartPolicy::KeepStopped,
            _ => RestartPolicy::None,
        };
        let always_restarts = match label("containerd.io/restart.policy") {
            None | Some("always") => true,
            Some("unless-stopped") => {
                label("containerd.io/restart.explicitly-stopped") != Some("true")
            }
            Some(_) => false,
        };
        // A task that was created and not started has not run yet.
        let task = task.filter(|task| task.state() != TaskState::Created);
        let running = match task.map(Task::state) {
            Some(TaskState::Unknown) => bail!("the state of {} is unknown", container.id),
            Some(TaskState::Stopped) => restart == RestartPolicy::Active && always_restarts,
            Some(_) => true,
            None => false,
        };
        let created = container.created_at.unwrap_or_default();
        let ended = task.and_then(|task| task.exited_at).and_then(|time| {
            let seconds = u64::try_from(time.seconds).ok()?;
            seconds.checked_mul(1000)?.checked_add(u64::try_from(time.nanos).ok()? / 1_000_000)
        });
        Ok(HostContainer {
            key: ContainerKey {
                runtime: RuntimeKind::Containerd,
                socket: self.socket.clone(),
                namespace: namespace.to_owned(),
                id: container.id.clone(),
                created: format!("{}.{:09}", created.seconds, created.nanos),
            },
            name: shown(&format!("{namespace}/{}", label("nerdctl/name").unwrap_or(&container.id))),
            running,
            run: task.map(|task| task.pid.to_string()),
            ended_unix_ms: ended,
            restart,
            stop_grace: stop_grace(label("nerdctl/stop-timeout").and_then(|it| it.parse().ok())),
            kubernetes: namespace == KUBERNETES_NAMESPACE || label(POD_LABEL).is_some(),
            streams: task.map(streams).transpose()?.unwrap_or_default(),
            ..HostContainer::default()
        })
    }

    async fn obstacle(&self, container: &Container, task: &Task) -> Result<Option<StopObstacle>> {
        let has_ended = task.state() == TaskState::Stopped;
        Ok(if !has_ended && self.host.is_own(&container.id, task.pid).await? {
            Some(StopObstacle::Own)
        } else if container.labels.get("nerdctl/auto-remove").is_some_and(|it| it == "true") {
            Some(StopObstacle::AutoRemove)
        } else if matches!(task.state(), TaskState::Paused | TaskState::Pausing) {
            Some(StopObstacle::Paused)
        } else if is_pipe(&task.stdout) && self.host.has_client(Path::new(&task.stdout)).await? {
            // `ctr run --rm` leaves no other trace.
            Some(StopObstacle::Attached)
        } else {
            None
        })
    }
}

/// Any other output is empty, or an address such as `file:///var/log/job` or `binary:///logger`.
pub fn is_pipe(output: &str) -> bool {
    output.starts_with('/') && output != "/dev/null"
}

fn streams(task: &Task) -> Result<TaskStreams> {
    let Task { stdin, stdout, stderr, terminal, .. } = task.clone();
    let longest = stdin.len().max(stdout.len()).max(stderr.len());
    ensure!(longest <= MAX_STREAM_BYTES, "the address of a stream of {} is too long", task.id);
    Ok(TaskStreams { stdin, stdout, stderr, terminal })
}
