//! Keeps the device-info ConfigMap true, and takes operators' edits from it.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::PostParams;
use tokio::time::sleep;

use super::Session;
use npu_agent_api::retries;
use npu_agent_engine::clock::unix_time;
use npu_agent_mindcluster::device_info::{self, LABEL, NAME_PREFIX, NAMESPACE, Report};
use npu_agent_mindcluster::separations::{self, RECEIPT};

/// `UpdateTime` is in seconds and must rise, so writing faster would run it into the future.
const PAUSE: Duration = Duration::from_secs(1);

pub async fn keep(session: Session, mut first_start: bool) -> Result<Infallible> {
    let (link, name) = (&session.link, format!("{NAME_PREFIX}{}", session.node));
    let maps = session.config_maps(NAMESPACE);
    let mut watched = session.config_map("watch the device info", NAMESPACE, &name);
    let (mut changes, mut delays) = (link.api.changes(), retries());
    let mut current = watched.next().await?;
    let mut last_time = 0;
    loop {
        watched.refresh(&mut current);
        let mut wanted = current.clone().unwrap_or_default();
        let present = wanted.data.take().unwrap_or_default();
        // With no state of our own, even what we wrote ourselves is news.
        let receipt = wanted.annotations().get(RECEIPT).filter(|_| !first_start);
        session.tell_core(separations::edits(&present, receipt, &link.reader.mindcluster())).await;

        let (snapshot, pods) = (link.reader.mindcluster(), link.api.pods().unwrap_or_default());
        let premature = snapshot.chips.is_empty();
        let receipt = receipt.cloned();
        let render = |time| {
            let mut data = device_info::render(&snapshot, &pods, time);
            separations::carry_forward(&present, receipt.as_ref(), &snapshot, &mut data);
            Some(data)
        };
        first_start &= premature;
        let written_at = Report::read(&present).map_or(0, |report| report.device_info.update_time);
        last_time = written_at.max(last_time);
        wanted.metadata.name = Some(name.clone());
        wanted.labels_mut().insert(LABEL.0.to_owned(), LABEL.1.to_owned());
        wanted.annotations_mut().insert(RECEIPT.to_owned(), separations::receipt(&snapshot));
        wanted.data = render(written_at);
        if premature || Some(&wanted) == current.as_ref() {
            delays.reset();
            session.changed(&mut changes, watched.update(&mut current)).await?;
            continue;
        }
        let time = unix_time().as_secs().cast_signed().max(last_time.saturating_add(1));
        wanted.data = render(time);
        match write(&session, &maps, &wanted, current.is_some()).await {
            Ok(written) => {
                (current, last_time) = (Some(written), time);
                sleep(PAUSE).await;
            }
            Err(_) => sleep(delays.jittered()).await,
        }
    }
}

/// A replacement carries the version that it was made from, so it cannot overwrite an unseen edit.
async fn write(
    session: &Session,
    maps: &kube::Api<ConfigMap>,
    map: &ConfigMap,
    exists: bool,
) -> Result<ConfigMap, Option<u16>> {
    let (api, options) = (&session.link.api, PostParams::default());
    match exists {
        true => {
            api.write("write the device info", maps.replace(&map.name_any(), &options, map)).await
        }
        false => api.write("write the device info", maps.create(&options, map)).await,
    }
}
