//! Tells the core which container holds which device. Kubelet has no watch for that, so this polls.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use npu_agent_api::Api;
use npu_agent_api::pod_resources::{ListedResources, Lister};
use npu_agent_engine::clock::until_tick;
use npu_agent_engine::{EngineHandle, NodeReader};
use npu_agent_model::{Input, Mode, Verdict};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::channel::send_if_changed;
use crate::config::PluginConfig;
use crate::dra::unleased_id;
use crate::finished_pods::FinishedPods;
use crate::runtime_holders::{Coverage, watch_runtime};

/// Kubelet records an allocation just after our reply, so a requested listing waits this long.
/// The wait also keeps the agent under kubelet's rate limit.
const AFTER_ALLOCATE: Duration = Duration::from_millis(50);
/// The holders become unknown after this many failures in a row. A restart of kubelet causes
/// fewer, so metrics keep their pod labels through one.
const FAILURES_TO_GIVE_UP: u32 = 3;

/// `on_listing` gets each listing before the core does, or `None` if the holders are unknown.
pub async fn watch_holders(
    config: Arc<PluginConfig>,
    api: Api,
    engine: EngineHandle,
    reader: NodeReader,
    on_listing: impl Fn(Option<&ListedResources>),
) -> Infallible {
    let (coverage_sender, coverage) = watch::channel(Coverage::NotListedYet);
    let lister = Lister::new(config.pod_resources_socket.clone());
    tokio::select! {
        never = poll_kubelet(lister, api, &engine, &reader, coverage_sender, on_listing) => never,
        never = watch_runtime(&config, &engine, &reader, coverage) => never,
    }
}

async fn poll_kubelet(
    mut lister: Lister,
    api: Api,
    engine: &EngineHandle,
    reader: &NodeReader,
    coverage: watch::Sender<Coverage>,
    on_listing: impl Fn(Option<&ListedResources>),
) -> Infallible {
    // A kubelet that is new enough for DRA does not list finished pods.
    let serves_claims = matches!(reader.current().mode, Mode::Claims { .. });
    let mut finished = (!serves_claims).then(|| FinishedPods::new(api.clone(), reader.clone()));
    // Before the first success there are no holders to keep, so a failure is reported at once.
    let mut failures = FAILURES_TO_GIVE_UP;
    let mut had_holders = false;
    loop {
        let reconnecting = !lister.is_connected();
        // A pod that was admitted before kubelet is asked cannot be mistaken for its predecessor.
        let watched = api.pods();
        let mut reply = lister.pods().await;
        if let (Ok(pods), Some(finished)) = (&mut reply, &mut finished) {
            finished.remove_devices(pods).await;
        }
        let listed = reply.map(|pods| {
            let snapshot = reader.current();
            send_if_changed(&coverage, Coverage::of(&pods, &snapshot));
            ListedResources::of(&pods, &snapshot, |name| unleased_id(&snapshot, name))
        });
        let mut interval = reader.timing.intervals().pod_resources_listing;
        match listed {
            // A kubelet that has just started may not know its pods yet.
            Ok(listed) if listed.is_empty() && reconnecting && had_holders => {}
            Ok(listed) => {
                failures = 0;
                had_holders = !listed.is_empty();
                on_listing(Some(&listed));
                let inputs = [
                    Input::Listed(listed.pods),
                    Input::Claimants(listed.claimants),
                    Input::Holders(Ok(listed.holders)),
                ];
                engine.send(inputs.into_iter().chain(watched.map(Input::ListedAfter))).await;
                // Kubelet sees such a chip as healthy until the agent knows that its pod has ended.
                if has_busy_withheld_chip(reader) {
                    interval = reader.timing.poll_interval;
                }
                interval = until_tick(interval);
            }
            Err(error) => {
                failures = failures.saturating_add(1);
                if failures >= FAILURES_TO_GIVE_UP {
                    on_listing(None);
                    send_if_changed(&coverage, Coverage::Incomplete);
                    engine.send([Input::Holders(Err(format!("{error:#}")))]).await;
                }
            }
        }
        let requested = timeout(interval, engine.pod_listing_requested()).await.is_ok();
        if requested {
            sleep(AFTER_ALLOCATE).await;
        }
    }
}

fn has_busy_withheld_chip(reader: &NodeReader) -> bool {
    let snapshot = reader.current();
    snapshot.chips.iter().any(|chip| chip.verdict() == Verdict::Withheld && chip.holder.is_some())
}
