//! Reconciles MindCluster's device-info ConfigMap, and takes operators' edits from it.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::PostParams;
use npu_agent_api::{Outcome, Reconciler, WriteResult, reconcile_loop};
use npu_agent_engine::clock::unix_time;
use npu_agent_mindcluster::device_info::{self, LABEL, NAME_PREFIX, NAMESPACE, Report};
use npu_agent_mindcluster::separations::{self, RECEIPT};

use crate::context::Context;
use crate::watched::Watched;

const PURPOSE: &str = "write the device info";
/// `UpdateTime` is in seconds and must rise with each write, so faster writes would push it into
/// the future.
const PAUSE_AFTER_WRITE: Duration = Duration::from_secs(1);

pub async fn reconcile_device_info(context: Context, first_start: bool) -> Result<Infallible> {
    let name = format!("{NAME_PREFIX}{}", context.node_name);
    let watch = context.watch_config_map("watch the device info", NAMESPACE, &name);
    let map = Watched::listed(&context.api, watch).await?;
    reconcile_loop(DeviceInfoWriter { context, name, map, first_start, last_update_time: 0 }).await
}

struct DeviceInfoWriter {
    context: Context,
    name: String,
    map: Watched<ConfigMap>,
    /// No state was restored, and the ConfigMap's separations have not been adopted yet.
    first_start: bool,
    /// The highest `UpdateTime` that was seen or written.
    last_update_time: i64,
}

impl Reconciler for DeviceInfoWriter {
    async fn reconcile(&mut self) -> Result<Outcome> {
        let context = &self.context;
        self.map.refresh();
        let mut wanted = self.map.current.clone().unwrap_or_default();
        let present = wanted.data.take().unwrap_or_default();
        // The annotation records which separations the agent wrote. An agent without state ignores
        // it, so that it adopts those too.
        let last_applied =
            if self.first_start { None } else { wanted.annotations().get(RECEIPT).cloned() };
        let edits =
            separations::edits(&present, last_applied.as_ref(), &context.reader.mindcluster());
        context.apply_edits(edits).await;

        let present_time =
            Report::read(&present).map_or(0, |report| report.device_info.update_time);
        self.last_update_time = self.last_update_time.max(present_time);
        let snapshot = context.reader.mindcluster();
        if snapshot.chips.is_empty() {
            return Ok(Outcome::Settled);
        }
        self.first_start = false;

        let pods = context.api.pods().unwrap_or_default();
        let render = |update_time| {
            let mut data = device_info::render(&snapshot, &pods, update_time);
            separations::carry_forward(&present, last_applied.as_ref(), &snapshot, &mut data);
            data
        };
        wanted.metadata.name = Some(self.name.clone());
        wanted.labels_mut().insert(LABEL.0.to_owned(), LABEL.1.to_owned());
        wanted.annotations_mut().insert(RECEIPT.to_owned(), separations::receipt(&snapshot));
        // Compare at the present time stamp, so that time alone causes no write.
        wanted.data = Some(render(present_time));
        if self.map.current.as_ref() == Some(&wanted) {
            return Ok(Outcome::Settled);
        }

        let now = unix_time().as_secs().cast_signed();
        let update_time = now.max(self.last_update_time.saturating_add(1));
        wanted.data = Some(render(update_time));
        let Ok(written) = self.write(&wanted).await else { return Ok(Outcome::Failed) };
        self.map.current = Some(written);
        self.last_update_time = update_time;
        Ok(Outcome::RepeatAfter(PAUSE_AFTER_WRITE))
    }

    async fn wait_for_change(&mut self) -> Result<()> {
        self.map.wait_for_change().await
    }
}

impl DeviceInfoWriter {
    /// A replacement names the version that it was made from, so it cannot overwrite an unseen edit.
    async fn write(&self, map: &ConfigMap) -> WriteResult<ConfigMap> {
        let maps = self.context.config_maps(NAMESPACE);
        let options = PostParams::default();
        if self.map.current.is_some() {
            self.context.api.write(PURPOSE, maps.replace(&self.name, &options, map)).await
        } else {
            self.context.api.write(PURPOSE, maps.create(&options, map)).await
        }
    }
}
