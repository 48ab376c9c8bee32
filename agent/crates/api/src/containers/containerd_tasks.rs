//! Stops and starts a container in containerd, which has no one call for either.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use npu_agent_model::{ContainerKey, HostContainer, OrderOutcome, RestartPolicy, TaskStreams};
use npu_kubelet::containerd::snapshots::snapshots_client::SnapshotsClient;
use npu_kubelet::containerd::snapshots::{self, MountsRequest};
use npu_kubelet::containerd::tasks::{CreateRequest, KillRequest, Mount};
use npu_kubelet::containerd::{Container, FieldMask, UpdateRequest};
use serde_json::Value;
use tokio::time::timeout;

use super::containerd::{
    Containerd, RESTART_STATUS, RUNNING, SUSPENDED, answer, for_task, if_found, in_namespace,
    is_pipe,
};

const STOP_SIGNAL: &str = "io.containerd.image.config.stop-signal";

impl Containerd {
    /// The task is left as it ends, so that a later listing can tell whether another has run since.
    pub async fn stop(&self, container: &HostContainer) -> Result<OrderOutcome> {
        let key = &container.key;
        let record = self.record(key).await?;
        if container.restart == RestartPolicy::Active {
            self.set_restart_status(key, SUSPENDED).await?;
        }
        let signal = record.labels.get(STOP_SIGNAL).and_then(|name| parse_signal(name));
        let was_running = self.kill(key, signal.unwrap_or(Signal::SIGTERM), false).await?;
        if !was_running && container.restart == RestartPolicy::None {
            return Ok(OrderOutcome::Skipped);
        }
        match timeout(container.stop_grace, self.wait(key)).await {
            Ok(ended) => ended?,
            Err(_) => {
                self.kill(key, Signal::SIGKILL, true).await?;
                self.wait(key).await?;
            }
        }
        Ok(OrderOutcome::Done)
    }

    /// Gives the container a new task, with the same root file system and spec.
    pub async fn start(
        &self,
        container: &HostContainer,
        streams: &TaskStreams,
    ) -> Result<OrderOutcome> {
        let key = &container.key;
        let task = || for_task(&key.namespace, &key.id);
        // That is the stopped task, or one that an interrupted start has left.
        if_found(self.tasks().delete(task()?).await)?;
        let request = self.create_request(key, streams).await?;
        answer(self.tasks().create(in_namespace(&key.namespace, request)?).await)?;
        if let Err(error) = answer(self.tasks().start(task()?).await) {
            // If it stayed, the next listing would take it for a run that has ended.
            let _ = self.tasks().delete(task()?).await;
            return Err(error);
        }
        self.resume_policy(container).await?;
        Ok(OrderOutcome::Done)
    }

    pub async fn resume_policy(&self, container: &HostContainer) -> Result<()> {
        if container.restart == RestartPolicy::Suspended {
            self.set_restart_status(&container.key, RUNNING).await?;
        }
        Ok(())
    }

    async fn record(&self, key: &ContainerKey) -> Result<Container> {
        self.container(&key.namespace, &key.id).await?.context("the container has been removed")
    }

    async fn set_restart_status(&self, key: &ContainerKey, status: &str) -> Result<()> {
        let labels = BTreeMap::from([(RESTART_STATUS.to_owned(), status.to_owned())]);
        let request = UpdateRequest {
            container: Some(Container { id: key.id.clone(), labels, ..Container::default() }),
            update_mask: Some(FieldMask { paths: vec![format!("labels.{RESTART_STATUS}")] }),
        };
        answer(self.containers().update(in_namespace(&key.namespace, request)?).await)?;
        Ok(())
    }

    /// Returns whether there was a process to signal.
    async fn kill(&self, key: &ContainerKey, signal: Signal, all: bool) -> Result<bool> {
        let request = KillRequest { container_id: key.id.clone(), signal: signal as u32, all };
        Ok(if_found(self.tasks().kill(in_namespace(&key.namespace, request)?).await)?.is_some())
    }

    async fn wait(&self, key: &ContainerKey) -> Result<()> {
        if_found(self.tasks().wait(for_task(&key.namespace, &key.id)?).await)?;
        Ok(())
    }

    async fn create_request(
        &self,
        key: &ContainerKey,
        streams: &TaskStreams,
    ) -> Result<CreateRequest> {
        // A log file or a logger goes on. A pipe has no reader, and the shim would wait for one.
        let output = |old: &String| if is_pipe(old) { "/dev/null".to_owned() } else { old.clone() };
        // A shell ends without its input. The pipe is gone after a reboot.
        let has_input = self.host.locate(Path::new(&streams.stdin)).await.is_ok();
        Ok(CreateRequest {
            container_id: key.id.clone(),
            rootfs: self.root_mounts(key).await?,
            stdin: if has_input { streams.stdin.clone() } else { String::new() },
            stdout: output(&streams.stdout),
            stderr: output(&streams.stderr),
            terminal: streams.terminal,
        })
    }

    /// None for a container whose spec names a directory as its root.
    async fn root_mounts(&self, key: &ContainerKey) -> Result<Vec<Mount>> {
        let Container { snapshotter, snapshot_key, spec, .. } = self.record(key).await?;
        if snapshot_key.is_empty() {
            return Ok(Vec::new());
        }
        let request =
            in_namespace(&key.namespace, MountsRequest { snapshotter, key: snapshot_key })?;
        let reply = answer(SnapshotsClient::new(self.channel.clone()).mounts(request).await)?;
        // Under SELinux the client must add the container's label.
        let spec: Value =
            serde_json::from_slice(&spec.unwrap_or_default().json).unwrap_or_default();
        let label = spec["linux"]["mountLabel"].as_str().filter(|label| !label.is_empty());
        let mount = |snapshots::Mount { r#type, source, target, mut options }| {
            options.extend(label.map(|label| format!("context=\"{label}\"")));
            Mount { r#type, source, target, options }
        };
        Ok(reply.mounts.into_iter().map(mount).collect())
    }
}

/// An image may write `SIGQUIT`, `QUIT` or `3`.
fn parse_signal(text: &str) -> Option<Signal> {
    match text.parse::<i32>() {
        Ok(number) => Signal::try_from(number).ok(),
        Err(_) => {
            format!("SIG{}", text.to_ascii_uppercase().trim_start_matches("SIG")).parse().ok()
        }
    }
}
