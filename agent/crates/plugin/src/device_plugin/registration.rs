//! Stays registered through every kind of kubelet restart.
//!
//! Each registration has a socket with a new name. So one agent cannot remove another's socket, and
//! the kubelets that refuse a path to which they are still connected accept ours.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use npu_agent_engine::{Backoff, Registration};
use npu_kubelet::device_plugin::device_plugin_server::DevicePluginServer;
use npu_kubelet::device_plugin::registration_client::RegistrationClient;
use npu_kubelet::device_plugin::{self as api, KUBELET_SOCKET};
use npu_kubelet::{Server, connect};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tonic::service::Routes;
use tracing::{info, warn};

use super::directory::PluginDirectory;
use super::plugin::ResourcePlugin;
use super::resource::Resource;
use super::service::{OPTIONS, PluginService};
use crate::socket_name;

/// Kubelet allows itself 10 s to connect back to the plugin.
const REGISTER_LIMIT: Duration = Duration::from_secs(15);
/// Kubelet's socket exists a moment before it accepts connections, so the first retry comes soon.
const FIRST_DELAY_AFTER_FAILURE: Duration = Duration::from_millis(2);
/// When a stream ends, kubelet closes the resource's newest connection. Registering before it has
/// done so would only lose the new one.
const FIRST_DELAY_AFTER_LOSS: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(5);

pub async fn stay_registered(path: PathBuf, plugin: ResourcePlugin) -> Infallible {
    let resource = &plugin.resource;
    wait_until_injectable(resource).await;
    let check_interval = resource.reader.timing.intervals().kubelet_socket_check;
    let mut directory = PluginDirectory::new(path.clone(), check_interval);
    let mut after_failure = Backoff::new(FIRST_DELAY_AFTER_FAILURE, MAX_DELAY);
    let mut after_loss = Backoff::new(FIRST_DELAY_AFTER_LOSS, MAX_DELAY);
    loop {
        let kubelet = directory.kubelet_socket();
        let restarted = |directory: &PluginDirectory| directory.kubelet_socket() != kubelet;
        let attempt = tokio::select! {
            attempt = timeout(REGISTER_LIMIT, register(&path, &plugin)) => {
                attempt.unwrap_or_else(|_| Err(anyhow!("kubelet did not finish registering us")))
            }
            () = directory.wait_until(restarted) => Err(anyhow!("kubelet restarted")),
        };
        let delay = match attempt {
            Ok((server, mut open_streams)) => {
                report(resource, Registration::Registered);
                let registered_at = Instant::now();
                let socket_removed =
                    |directory: &PluginDirectory| restarted(directory) || !server.is_reachable();
                let why = tokio::select! {
                    _ = open_streams.wait_for(|count| *count == 0) => "kubelet stopped watching",
                    () = directory.wait_until(socket_removed) => "a socket was removed",
                };
                report(resource, Registration::Unregistered(why.to_owned()));
                if registered_at.elapsed() > MAX_DELAY {
                    after_loss.reset();
                }
                after_loss.next_delay()
            }
            Err(error) => {
                report(resource, Registration::Unregistered(format!("{error:#}")));
                // Without a kubelet there is nothing to retry until its socket appears.
                if kubelet.is_some() { after_failure.next_delay() } else { Duration::MAX }
            }
        };
        // A restart of kubelet cuts the delay short.
        let _ = timeout(delay, directory.wait_until(restarted)).await;
        if restarted(&directory) {
            after_failure.reset();
            after_loss.reset();
        }
    }
}

/// After a reboot, kubelet restarts a resource's containers as soon as the resource is registered,
/// with the CDI names that it has stored. So the spec must exist by then.
async fn wait_until_injectable(resource: &Resource) {
    let mut injector = resource.injector.clone();
    loop {
        let snapshot = resource.reader.current();
        // All of a resource's chips are in one spec, so the first stands for all.
        let first = snapshot.units(&resource.name).next().map(|unit| unit.chip.device.id.clone());
        let Some(chip) = first else { return };
        match injector.injectable(&chip) {
            Some(Ok(())) => return,
            Some(Err(error)) => report(resource, Registration::Unregistered(error.to_string())),
            None => {}
        }
        injector.changed().await;
    }
}

/// Returns once kubelet is watching the list, with the server and the number of its open streams.
async fn register(
    directory: &Path,
    plugin: &ResourcePlugin,
) -> Result<(Server, watch::Receiver<usize>)> {
    let kubelet = directory.join(KUBELET_SOCKET);
    let channel =
        connect(&kubelet).await.with_context(|| format!("cannot reach {}", kubelet.display()))?;
    let endpoint = socket_name::fresh(socket_name::stem_for(&plugin.resource.name));
    let (count_sender, mut open_streams) = watch::channel(0);
    let service = PluginService { plugin: plugin.clone(), open_streams: count_sender };
    let routes = Routes::new(DevicePluginServer::new(service));
    let server = Server::bind(directory.join(&endpoint), routes)
        .with_context(|| format!("cannot make a socket in {}", directory.display()))?;
    let request = api::RegisterRequest {
        version: api::VERSION.to_owned(),
        endpoint,
        resource_name: plugin.resource.name.clone(),
        options: Some(OPTIONS),
    };
    let reply = RegistrationClient::new(channel).register(request).await;
    reply.map_err(|status| anyhow!("kubelet refused: {}", status.message()))?;
    open_streams.changed().await?;
    Ok((server, open_streams))
}

/// Records the state, and logs it if it has changed.
fn report(resource: &Resource, state: Registration) {
    if !resource.engine.activity.set_registration(&resource.name, state.clone()) {
        return;
    }
    match state {
        Registration::Registered => info!(resource = resource.name, "registered with kubelet"),
        Registration::Unregistered(why) => {
            warn!(resource = resource.name, why, "not registered with kubelet; retrying");
        }
    }
}
