//! Asks kubelet which container holds which of its ids. There is no watch, so it polls.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use npu_hal::DeviceId;
use npu_kubelet::pod_resources::ListPodResourcesRequest;
use npu_kubelet::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

use crate::core::{Holder, Input, PodName, Snapshot};
use crate::engine::Inbox;
use crate::views::Views;

const POLLS_PER_LIST: u32 = 5;
const CALL_LIMIT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 16 << 20;
/// Kubelet records an allocation just after our reply. This also keeps us under its rate limit.
const AFTER_ALLOCATE: Duration = Duration::from_millis(50);
/// A kubelet restart is over by then, and pods keep their labels through it.
const FAILURES_TO_GIVE_UP: u32 = 3;

/// Every pod that kubelet lists, with the container that holds each of its ids of our resources.
pub type Listing = BTreeMap<PodName, Vec<(DeviceId, String)>>;

pub struct Lister {
    socket: PathBuf,
    client: Option<PodResourcesListerClient<Channel>>,
}

impl Lister {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, client: None }
    }

    pub async fn list(&mut self, snapshot: &Snapshot) -> Result<Listing> {
        let listed = timeout(CALL_LIMIT, self.call(snapshot)).await;
        listed.unwrap_or_else(|_| Err(anyhow!("{} gives no answer", self.socket.display())))
    }

    /// The connection is kept only after a call that worked.
    async fn call(&mut self, snapshot: &Snapshot) -> Result<Listing> {
        let mut client = match self.client.take() {
            Some(client) => client,
            None => {
                let channel = npu_kubelet::connect(&self.socket).await;
                let channel =
                    channel.with_context(|| format!("cannot reach {}", self.socket.display()))?;
                PodResourcesListerClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES)
            }
        };
        let reply = client.list(ListPodResourcesRequest {}).await;
        let reply = reply.map_err(|status| anyhow!("kubelet refused: {}", status.message()))?;
        self.client = Some(client);
        let resources = snapshot.resources();
        let mut listing = Listing::new();
        for pod in reply.into_inner().pod_resources {
            let held =
                listing.entry(PodName { namespace: pod.namespace, name: pod.name }).or_default();
            for container in pod.containers {
                // Another plugin's device may have the same id as one of ours.
                let ours = container
                    .devices
                    .into_iter()
                    .filter(|it| resources.contains(&*it.resource_name));
                held.extend(
                    ours.flat_map(|it| it.device_ids)
                        .map(|id| (DeviceId(id), container.name.clone())),
                );
            }
        }
        Ok(listing)
    }
}

fn inputs(listing: Listing) -> [Input; 2] {
    let pods = listing.keys().cloned().collect();
    let holders = listing.into_iter().flat_map(|(PodName { namespace, name }, held)| {
        held.into_iter().map(move |(id, container)| {
            (id, Holder { namespace: namespace.clone(), pod: name.clone(), container })
        })
    });
    [Input::Listed(pods), Input::Holders(Ok(holders.collect()))]
}

pub async fn follow(socket: PathBuf, inbox: Inbox, views: Views) -> Infallible {
    let mut lister = Lister::new(socket);
    let mut failures = FAILURES_TO_GIVE_UP;
    let mut had_holders = false;
    loop {
        let reconnecting = lister.client.is_none();
        match lister.list(&views.current()).await {
            // A kubelet that has just started may not know its pods yet.
            Ok(listing) if listing.values().all(Vec::is_empty) && reconnecting && had_holders => {}
            Ok(listing) => {
                (failures, had_holders) = (0, !listing.values().all(Vec::is_empty));
                inbox.send(inputs(listing)).await;
            }
            Err(error) => {
                failures = failures.saturating_add(1);
                if failures >= FAILURES_TO_GIVE_UP {
                    inbox.send([Input::Holders(Err(format!("{error:#}")))]).await;
                }
            }
        }
        if timeout(views.timing.poll_interval * POLLS_PER_LIST, views.pods_changed.notified())
            .await
            .is_ok()
        {
            sleep(AFTER_ALLOCATE).await;
        }
    }
}
