//! Stays registered through every kind of kubelet restart.
//!
//! Each registration has a socket with a fresh name. So no instance can remove another's, and
//! kubelets that refuse a path that is still connected have nothing to refuse.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use inotify::{EventStream, Inotify, WatchMask};
use npu_kubelet::device_plugin::device_plugin_server::DevicePluginServer;
use npu_kubelet::device_plugin::registration_client::RegistrationClient;
use npu_kubelet::device_plugin::{self as api, KUBELET_SOCKET};
use npu_kubelet::{Server, SocketIdentity, connect};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::StreamExt;
use tonic::service::Routes;
use tracing::{info, warn};

use super::plugin::{OPTIONS, ResourcePlugin, Plugin};
use npu_agent_engine::Backoff;
use crate::socket_name;

/// Kubelet allows itself 10 s to dial us back.
const REGISTER_LIMIT: Duration = Duration::from_secs(15);
/// When a stream ends, kubelet closes the resource's newest connection. Registering before it has
/// done so would only lose the new one.
const AFTER_LOSS: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(5);

/// Kubelet's plugin folder.
struct Folder {
    path: PathBuf,
    recheck: Duration,
    changes: Option<EventStream<[u8; 1024]>>,
}

impl Folder {
    fn kubelet(&self) -> Option<SocketIdentity> {
        SocketIdentity::of(&self.path.join(KUBELET_SOCKET))
    }

    /// Returns when `condition` holds. The folder itself can be missing or replaced, which no
    /// watch on it reports, so it is looked at on a timer too.
    async fn until(&mut self, condition: impl Fn(&Self) -> bool) {
        loop {
            if self.changes.is_none() {
                self.changes = Inotify::init().and_then(|it| it.into_event_stream([0; 1024])).ok();
            }
            let mask = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE;
            let watching =
                self.changes.as_ref().is_some_and(|it| it.watches().add(&self.path, mask).is_ok());
            if condition(self) {
                return;
            }
            match &mut self.changes {
                Some(changes) if watching => drop(timeout(self.recheck, changes.next()).await),
                _ => sleep(Duration::from_millis(250)).await,
            }
        }
    }
}

pub async fn maintain(path: PathBuf, offer: ResourcePlugin) -> Infallible {
    until_givable(&offer).await;
    let mut folder = Folder { path, recheck: offer.reader.timing.poll_interval * 5, changes: None };
    // Kubelet's socket exists a moment before it accepts.
    let mut after_refusal = Backoff::new(Duration::from_millis(2), MAX_DELAY);
    let mut after_loss = Backoff::new(AFTER_LOSS, MAX_DELAY);
    loop {
        let kubelet = folder.kubelet();
        let replaced = |folder: &Folder| folder.kubelet() != kubelet;
        let path = folder.path.clone();
        let attempt = tokio::select! {
            attempt = timeout(REGISTER_LIMIT, register(&path, &offer)) => attempt,
            () = folder.until(replaced) => Ok(Err(anyhow!("kubelet restarted"))),
        };
        let delay = match attempt
            .unwrap_or_else(|_| Err(anyhow!("kubelet did not finish registering us")))
        {
            Ok((server, mut watchers)) => {
                report(&offer, Ok(()));
                let since = Instant::now();
                let why = tokio::select! {
                    _ = watchers.wait_for(|count| *count == 0) => "kubelet stopped watching",
                    () = folder.until(|it| replaced(it) || !server.is_reachable()) => "a socket was removed",
                };
                report(&offer, Err(why.to_owned()));
                if since.elapsed() > MAX_DELAY {
                    after_loss.reset();
                }
                after_loss.next_delay()
            }
            Err(error) => {
                report(&offer, Err(format!("{error:#}")));
                if kubelet.is_some() { after_refusal.next_delay() } else { Duration::MAX }
            }
        };
        let _ = timeout(delay, folder.until(replaced)).await;
        if replaced(&folder) {
            after_refusal.reset();
            after_loss.reset();
        }
    }
}

/// After a reboot, kubelet restarts a resource's containers once it is registered, under the CDI
/// names that it remembers. So the spec must be back by then.
async fn until_givable(offer: &ResourcePlugin) {
    let mut injector = offer.injector.clone();
    loop {
        let snapshot = offer.reader.current();
        let first = snapshot.units(&offer.resource).next().map(|unit| unit.chip.device.id.clone());
        match first.map_or(Some(Ok(())), |chip| injector.can_give(&chip)) {
            Some(Ok(())) => return,
            Some(Err(why)) => report(offer, Err(why)),
            None => {}
        }
        injector.changed().await;
    }
}

/// Returns once kubelet is watching the list.
async fn register(folder: &Path, offer: &ResourcePlugin) -> Result<(Server, watch::Receiver<usize>)> {
    let kubelet = folder.join(KUBELET_SOCKET);
    let channel =
        connect(&kubelet).await.with_context(|| format!("cannot reach {}", kubelet.display()))?;
    let endpoint = socket_name::fresh(socket_name::stem_for(&offer.resource));
    let (watchers, mut watched) = watch::channel(0);
    let routes = Routes::new(DevicePluginServer::new(Plugin { offer: offer.clone(), watchers }));
    let server = Server::bind(folder.join(&endpoint), routes)
        .with_context(|| format!("cannot make a socket in {}", folder.display()))?;
    let request = api::RegisterRequest {
        version: api::VERSION.to_owned(),
        endpoint,
        resource_name: offer.resource.clone(),
        options: Some(OPTIONS),
    };
    let refused = |status: tonic::Status| anyhow!("kubelet refused: {}", status.message());
    RegistrationClient::new(channel).register(request).await.map_err(refused)?;
    watched.changed().await?;
    Ok((server, watched))
}

fn report(offer: &ResourcePlugin, state: Result<(), String>) {
    let resource = &offer.resource;
    if offer.reader.note_registration(resource, &state) {
        match state {
            Ok(()) => info!(resource, "registered with kubelet"),
            Err(why) => warn!(resource, why, "not registered with kubelet; retrying"),
        }
    }
}
