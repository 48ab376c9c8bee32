//! Reconciles MindCluster's device-info ConfigMap, and takes operators' edits from it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::PostParams;
use npu_agent_api::status::{CONFLICT, FIRST_SERVER_ERROR, NOT_FOUND};
use npu_agent_api::{Outcome, Reconciler, WriteResult, jitter, reconcile_loop};
use npu_agent_engine::clock::unix_time;
use npu_agent_mindcluster::device_info::{self, Data, LABEL, NAME_PREFIX, NAMESPACE, Report};
use npu_agent_mindcluster::separations::{self, OWNERS, Owners, RECEIPT};
use npu_agent_model::{OperatorEdit, Pods, Snapshot, excerpt};
use tokio::time::{Instant, sleep_until};
use tracing::info;

use crate::context::Context;
use crate::device_info_copy::{DeviceInfoCopy, Freshness};

const PURPOSE: &str = "write the device info";
/// `UpdateTime` is in seconds and must rise with each write, so faster writes would push it into
/// the future.
const PAUSE_AFTER_WRITE: Duration = Duration::from_secs(1);

pub async fn reconcile_device_info(context: Context) -> Result<Infallible> {
    let name = format!("{NAME_PREFIX}{}", context.node_name);
    let map = DeviceInfoCopy::new(&context, &name).await?;
    let writer = DeviceInfoWriter {
        refresh_at: next_refresh(&context),
        context,
        name,
        map,
        copy_may_be_wrong: false,
        last_update_time: 0,
        pods: NpuPods::new(),
    };
    reconcile_loop(writer).await
}

/// The vendor's plugin writes at least every 5 minutes. Volcano corrects its own list of free chips
/// only when `UpdateTime` rises, and restarts its informer after 10 minutes without news.
fn next_refresh(context: &Context) -> Option<Instant> {
    let interval = context.config.timing.intervals().device_info_refresh;
    context.config.volcano.then(|| Instant::now() + jitter::just_under(interval))
}

/// Whether each pod that asks for our resources has finished, by its UID.
type NpuPods = BTreeMap<String, bool>;

fn npu_pods(pods: &Pods, snapshot: &Snapshot) -> NpuPods {
    pods.values()
        .filter(|pod| pod.requests.iter().any(|request| snapshot.is_ours(&request.resource)))
        .map(|pod| (pod.uid.clone(), pod.finished))
        .collect()
}

/// A pod that kubelet refused may be finished already when it is first seen.
fn any_has_ended(before: &NpuPods, now: &NpuPods) -> bool {
    let finished = now.iter().any(|(uid, finished)| *finished && before.get(uid) != Some(&true));
    let deleted = before.iter().any(|(uid, finished)| !finished && !now.contains_key(uid));
    finished || deleted
}

struct DeviceInfoWriter {
    context: Context,
    name: String,
    map: DeviceInfoCopy,
    /// The agent itself may have changed the ConfigMap without updating the copy. Only a write
    /// settles that: it succeeds, or it is refused and the ConfigMap is read again.
    copy_may_be_wrong: bool,
    /// The highest `UpdateTime` that was seen or written.
    last_update_time: i64,
    /// When to write even if nothing has changed.
    refresh_at: Option<Instant>,
    /// The NPU pods as of the last pass that left the ConfigMap up to date.
    pods: NpuPods,
}

impl Reconciler for DeviceInfoWriter {
    async fn reconcile(&mut self) -> Result<Outcome> {
        let context = &self.context;
        let freshness = self.map.refresh().await;
        if freshness == Freshness::Unusable {
            return Ok(Outcome::Failed);
        }
        let mut wanted = self.map.current().cloned().unwrap_or_default();
        let mut present = wanted.data.take().unwrap_or_default();
        let snapshot = context.reader.mindcluster();
        let first_start = snapshot.first_start && !snapshot.chips.is_empty();
        if first_start {
            adopt_by_die_id(context, wanted.annotations().get(OWNERS), &mut present).await;
        }
        // The annotation records which separations the agent wrote. An agent without state ignores
        // it, so that it adopts those too.
        let last_applied =
            if first_start { None } else { wanted.annotations().get(RECEIPT).cloned() };
        let mut edits =
            separations::edits(&present, last_applied.as_ref(), &context.reader.mindcluster());
        edits.extend(first_start.then_some(OperatorEdit::AdoptionDone));
        context.apply_edits(edits).await;

        let present_time =
            Report::read(&present).map_or(0, |report| report.device_info.update_time);
        self.last_update_time = self.last_update_time.max(present_time);
        let snapshot = context.reader.mindcluster();
        if snapshot.chips.is_empty() {
            // `withdraw` now rewrites the ConfigMap.
            self.copy_may_be_wrong = true;
            context.api.not_needed(PURPOSE);
            return Ok(Outcome::Settled);
        }

        let pods = context.api.pods().unwrap_or_default();
        let render = |update_time| {
            let mut data = device_info::render(&snapshot, &pods, update_time);
            separations::carry_forward(&present, last_applied.as_ref(), &snapshot, &mut data);
            data
        };
        wanted.metadata.name = Some(self.name.clone());
        wanted.labels_mut().insert(LABEL.0.to_owned(), LABEL.1.to_owned());
        wanted.annotations_mut().insert(RECEIPT.to_owned(), separations::receipt(&snapshot));
        let owners = Owners::of(&snapshot, context.config.simulated);
        wanted.annotations_mut().insert(OWNERS.to_owned(), owners.annotation());
        // Volcano takes a pod's chips out of its own list, and puts them back only at the next
        // `UpdateTime`. If kubelet refused the pod, nothing else in the ConfigMap would change.
        let npu_pods = npu_pods(&pods, &snapshot);
        let is_due = self.copy_may_be_wrong
            || any_has_ended(&self.pods, &npu_pods)
            || self.refresh_at.is_some_and(|time| Instant::now() >= time);
        // Compare at the present time stamp, so that time alone causes no write.
        wanted.data = Some(render(present_time));
        if self.map.current() == Some(&wanted) && !is_due {
            self.pods = npu_pods;
            context.api.not_needed(PURPOSE);
            note_published(context, &snapshot);
            return Ok(Outcome::Settled);
        }

        let now = unix_time().as_secs().cast_signed();
        let update_time = now.max(self.last_update_time.saturating_add(1));
        wanted.data = Some(render(update_time));
        match self.write(&wanted).await {
            Ok(written) => self.map.replace(Some(written)),
            Err(Some(NOT_FOUND | CONFLICT)) => {
                self.map.mark_outdated();
                // The first sign of an edit is no failure, and must not delay a fault's report.
                let is_first_sign = freshness == Freshness::Assumed;
                return Ok(if is_first_sign {
                    Outcome::RepeatAfter(Duration::ZERO)
                } else {
                    Outcome::Failed
                });
            }
            // The write may have taken effect all the same.
            Err(None | Some(FIRST_SERVER_ERROR..)) => {
                self.copy_may_be_wrong = true;
                return Ok(Outcome::Failed);
            }
            Err(Some(_)) => return Ok(Outcome::Failed),
        }
        self.copy_may_be_wrong = false;
        self.last_update_time = update_time;
        self.pods = npu_pods;
        self.refresh_at = next_refresh(&self.context);
        note_published(&self.context, &snapshot);
        Ok(Outcome::RepeatAfter(PAUSE_AFTER_WRITE))
    }

    async fn wait_for_change(&mut self) -> Result<()> {
        // Without chips nothing is written, so the time can be in the past.
        let Some(refresh_at) =
            self.refresh_at.filter(|_| !self.context.reader.mindcluster().chips.is_empty())
        else {
            return self.map.wait_for_change().await;
        };
        tokio::select! {
            changed = self.map.wait_for_change() => changed,
            () = sleep_until(refresh_at) => Ok(()),
        }
    }
}

/// Volcano chooses chips from the ConfigMap, so an eviction waits until it shows the loss.
fn note_published(context: &Context, snapshot: &Snapshot) {
    if context.reader.recovery.may_evict() {
        let withheld = snapshot.chips.iter().filter(|chip| !chip.offered());
        let ids = withheld.map(|chip| chip.device.id.clone()).collect();
        context.api.update_schedulers_view(|view| view.withheld_from_volcano = ids);
    }
}

/// Takes the entries out of `present` for which an earlier agent recorded the chip, and gives each
/// to that chip.
async fn adopt_by_die_id(context: &Context, annotation: Option<&String>, present: &mut Data) {
    let Some(owners) = Owners::read(annotation) else { return };
    if owners.simulated == context.config.simulated {
        context.apply_edits(owners.take_edits(present)).await;
        return;
    }
    if let Some(chips) = present.get(separations::LIST).filter(|chips| !chips.is_empty()) {
        let chips = excerpt(chips);
        info!(chips, simulated = owners.simulated, "ignoring the separations of another machine");
    }
    present.retain(|key, _| !separations::is_key(key));
}

impl DeviceInfoWriter {
    /// A replacement names the version that it was made from, so it cannot overwrite an unseen edit.
    async fn write(&self, map: &ConfigMap) -> WriteResult<ConfigMap> {
        let maps = self.context.config_maps(NAMESPACE);
        let options = PostParams::default();
        if self.map.current().is_some() {
            self.context.api.write(PURPOSE, maps.replace(&self.name, &options, map)).await
        } else {
            self.context.api.write(PURPOSE, maps.create(&options, map)).await
        }
    }
}
