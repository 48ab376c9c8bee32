//! Asks kubelet which container holds which chip. There is no watch, so it polls.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use npu_hal::DeviceId;
use npu_kubelet::pod_resources::ListPodResourcesRequest;
use npu_kubelet::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

use crate::core::{Holder, Input, Snapshot};
use crate::engine::Inbox;
use crate::views::Views;

const POLLS_PER_LIST: u32 = 5;
const CALL_LIMIT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 16 << 20;
/// Kubelet records an allocation just after our reply. This also keeps us under its rate limit.
const AFTER_ALLOCATE: Duration = Duration::from_millis(50);
/// A kubelet restart is over by then, and pods keep their labels through it.
const FAILURES_TO_GIVE_UP: u32 = 3;

type Client = PodResourcesListerClient<Channel>;

pub async fn follow(
    socket: PathBuf,
    changed: Arc<Notify>,
    inbox: Inbox,
    views: Views,
) -> Infallible {
    let period = views.timing.poll_interval * POLLS_PER_LIST;
    let mut client = None;
    let mut failures = FAILURES_TO_GIVE_UP;
    let mut had_holders = false;
    loop {
        let reconnecting = client.is_none();
        let listed = timeout(CALL_LIMIT, list(&socket, &mut client, &views.current())).await;
        match listed.unwrap_or_else(|_| Err(anyhow!("{} gives no answer", socket.display()))) {
            // A kubelet that has just started may not know its pods yet.
            Ok(holders) if holders.is_empty() && reconnecting && had_holders => {}
            Ok(holders) => {
                (failures, had_holders) = (0, !holders.is_empty());
                inbox.send([Input::Holders(Ok(holders))]).await;
            }
            Err(error) => {
                (client, failures) = (None, failures.saturating_add(1));
                if failures >= FAILURES_TO_GIVE_UP {
                    inbox.send([Input::Holders(Err(format!("{error:#}")))]).await;
                }
            }
        }
        if timeout(period, changed.notified()).await.is_ok() {
            sleep(AFTER_ALLOCATE).await;
        }
    }
}

async fn list(
    socket: &Path,
    client: &mut Option<Client>,
    snapshot: &Snapshot,
) -> Result<Vec<(DeviceId, Holder)>> {
    let client = match client {
        Some(client) => client,
        None => {
            let channel = npu_kubelet::connect(socket).await;
            let channel = channel.with_context(|| format!("cannot reach {}", socket.display()))?;
            client.insert(Client::new(channel).max_decoding_message_size(MAX_REPLY_BYTES))
        }
    };
    let reply = client.list(ListPodResourcesRequest {}).await;
    let reply = reply.map_err(|status| anyhow!("kubelet refused: {}", status.message()))?;
    let resources = snapshot.resources();
    let mut holders = Vec::new();
    for pod in reply.into_inner().pod_resources {
        for container in pod.containers {
            // Another plugin's device may have the same id as one of ours.
            let ours =
                container.devices.into_iter().filter(|it| resources.contains(&*it.resource_name));
            for id in ours.flat_map(|devices| devices.device_ids) {
                let holder = Holder {
                    namespace: pod.namespace.clone(),
                    pod: pod.name.clone(),
                    container: container.name.clone(),
                };
                holders.push((DeviceId(id), holder));
            }
        }
    }
    Ok(holders)
}
