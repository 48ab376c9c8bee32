//! Tells the core which container holds which device. Kubelet has no watch for that, so this polls.

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use npu_agent_api::Api;
use npu_agent_api::pod_resources::{ListedResources, Lister};
use npu_agent_engine::{EngineHandle, NodeReader};
use npu_agent_model::{Input, Verdict};
use tokio::time::{sleep, timeout};

use crate::dra::unleased_id;
use crate::finished_pods::FinishedPods;

/// Kubelet records an allocation just after our reply, so a requested listing waits this long.
/// The wait also keeps the agent under kubelet's rate limit.
const AFTER_ALLOCATE: Duration = Duration::from_millis(50);
/// The holders become unknown after this many failures in a row. A restart of kubelet causes
/// fewer, so metrics keep their pod labels through one.
const FAILURES_TO_GIVE_UP: u32 = 3;

/// Without `api`, it is not known which pods have finished. `on_listing` gets each listing before
/// the core does, or `None` if the holders are unknown.
pub async fn watch_holders(
    socket: PathBuf,
    api: Option<Api>,
    engine: EngineHandle,
    reader: NodeReader,
    on_listing: impl Fn(Option<&ListedResources>),
) -> Infallible {
    let mut lister = Lister::new(socket);
    let mut finished = api.map(|api| FinishedPods::new(api, reader.clone()));
    // Before the first success there are no holders to keep, so a failure is reported at once.
    let mut failures = FAILURES_TO_GIVE_UP;
    let mut had_holders = false;
    loop {
        let reconnecting = !lister.is_connected();
        let mut reply = lister.pods().await;
        if let (Ok(pods), Some(finished)) = (&mut reply, &mut finished) {
            finished.remove_devices(pods).await;
        }
        let listed = reply.map(|pods| {
            let snapshot = reader.current();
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
                engine.send(inputs).await;
                // Kubelet sees such a chip as healthy until the agent knows that its pod has ended.
                if has_busy_withheld_chip(&reader) {
                    interval = reader.timing.poll_interval;
                }
            }
            Err(error) => {
                failures = failures.saturating_add(1);
                if failures >= FAILURES_TO_GIVE_UP {
                    on_listing(None);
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
