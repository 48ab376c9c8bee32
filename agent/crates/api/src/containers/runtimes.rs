//! Finds the host's Docker and containerd, and passes each call to the right one within a deadline.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use npu_agent_model::{
    ContainerKey, ContainerListing, ContainerOrder, HostContainer, OrderOutcome, RuntimeKind,
};
use npu_hal::Device;
use tokio::time::timeout;

use super::containerd::Containerd;
use super::docker::Docker;
use super::host::HostFiles;
use super::shown;
use crate::runtime::usual_sockets;

/// In a container, `/var/run` need not be a link to `/run`.
const USUAL_SOCKETS: [&str; 4] = [
    "/run/docker.sock",
    "/var/run/docker.sock",
    "/run/containerd/containerd.sock",
    "/var/run/containerd/containerd.sock",
];

#[derive(Clone)]
pub struct ContainersConfig {
    pub host_root: PathBuf,
    /// The `runtime-sockets` setting.
    pub sockets: Vec<PathBuf>,
    pub answer_timeout: Duration,
}

/// It keeps no connection, so a runtime may restart at any time.
#[derive(Clone)]
pub struct Runtimes {
    sockets: Vec<PathBuf>,
    host: HostFiles,
    /// For a listing of one runtime, for a start, and for a stop beyond its grace period.
    limit: Duration,
}

enum Client {
    Docker(Docker),
    Containerd(Containerd),
}

impl Runtimes {
    pub fn new(config: ContainersConfig) -> Self {
        // `auto` stands for the sockets that a kubelet may use, and Docker's own is not among them.
        let is_auto = config.sockets.iter().cloned().eq(usual_sockets());
        let sockets = match config.sockets.is_empty() || is_auto {
            true => USUAL_SOCKETS.map(PathBuf::from).to_vec(),
            false => config.sockets,
        };
        Self { sockets, host: HostFiles::new(&config.host_root), limit: config.answer_timeout * 3 }
    }

    pub fn set_chips<'a>(&mut self, chips: impl Iterator<Item = &'a Device>) {
        self.host.set_chips(chips);
    }

    /// The running containers, and those of `tracked` that still exist.
    pub async fn list(&self, tracked: &[ContainerKey]) -> ContainerListing {
        let mut listing = ContainerListing::default();
        // A tracked container keeps its socket, even if the settings have changed since.
        let known: BTreeSet<_> = tracked.iter().map(|key| key.socket.clone()).collect();
        let paths = known.into_iter().chain(self.sockets.iter().cloned()).collect();
        let sockets = match self.host.sockets(paths).await {
            Ok(sockets) => sockets,
            Err(error) => return ContainerListing { error: Some(error.to_string()), ..listing },
        };
        if sockets.is_empty() {
            listing.error = Some("no socket of Docker or containerd was found".to_owned());
        }
        for socket in sockets {
            let ours: Vec<_> = tracked.iter().filter(|key| key.socket == socket).collect();
            match within(self.limit, self.list_one(&socket, &ours)).await {
                Ok(containers) => {
                    listing.containers.extend(containers);
                    listing.answered.insert(socket);
                }
                Err(error) => {
                    listing.error.get_or_insert(describe(&socket, &error));
                }
            }
        }
        listing
    }

    async fn list_one(
        &self,
        socket: &Path,
        tracked: &[&ContainerKey],
    ) -> Result<Vec<HostContainer>> {
        let docker = Docker::new(socket, &self.host).await?;
        if docker.is_served().await? {
            docker.list(tracked).await
        } else {
            Containerd::connect(socket, &self.host).await?.list(tracked).await
        }
    }

    async fn client(&self, key: &ContainerKey) -> Result<(Client, Option<HostContainer>)> {
        Ok(match key.runtime {
            RuntimeKind::Docker => {
                let docker = Docker::new(&key.socket, &self.host).await?;
                let container = docker.inspect(&key.id).await?;
                (Client::Docker(docker), container)
            }
            RuntimeKind::Containerd => {
                let containerd = Containerd::connect(&key.socket, &self.host).await?;
                let container = containerd.inspect(&key.namespace, &key.id).await?;
                (Client::Containerd(containerd), container)
            }
        })
    }

    /// The container is read once more, since the core's listing is some seconds old.
    pub(super) async fn stop(&self, order: &ContainerOrder) -> OrderOutcome {
        let stop = async {
            let (client, container) = within(self.limit, self.client(&order.key)).await?;
            let Some(container) = container.filter(|it| order.may_stop(it)) else {
                return Ok(OrderOutcome::Skipped);
            };
            let limit = container.stop_grace + self.limit;
            match client {
                Client::Docker(docker) => within(limit, docker.stop(&container)).await,
                Client::Containerd(containerd) => within(limit, containerd.stop(&container)).await,
            }
        };
        outcome(&order.key, stop.await)
    }

    pub(super) async fn start(&self, order: &ContainerOrder) -> OrderOutcome {
        let start = async {
            let (client, container) = self.client(&order.key).await?;
            let Some(container) = container.filter(|it| it.key == order.key) else {
                return Ok(OrderOutcome::Skipped);
            };
            match client {
                Client::Docker(docker) if order.may_start(&container) => {
                    docker.start(&container).await
                }
                Client::Containerd(containerd) if order.may_start(&container) => {
                    containerd.start(&container, &order.streams).await
                }
                Client::Containerd(containerd) if container.running => {
                    containerd.resume_policy(&container).await?;
                    Ok(OrderOutcome::Skipped)
                }
                _ => Ok(OrderOutcome::Skipped),
            }
        };
        outcome(&order.key, within(self.limit, start).await)
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let too_late = || anyhow!("no answer within {}", humantime::format_duration(limit));
    timeout(limit, work).await.ok().with_context(too_late)?
}

fn outcome(key: &ContainerKey, result: Result<OrderOutcome>) -> OrderOutcome {
    result.unwrap_or_else(|error| OrderOutcome::Failed(describe(&key.socket, &error)))
}

fn describe(socket: &Path, error: &anyhow::Error) -> String {
    format!("{}: {}", socket.display(), shown(&format!("{error:#}")))
}
