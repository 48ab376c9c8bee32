//! Keeps the node-info ConfigMap true. It exists only while the host has a fault.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, PostParams};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Session;
use super::node_plan::MANAGER;
use npu_agent_api::{describe, retries};
use npu_agent_engine::clock::rfc3339;
use npu_agent_model::Source;
use npu_agent_mindcluster::device_info::LABEL;
use npu_agent_mindcluster::node_info::{
    NAME_PREFIX, NAMESPACE, REPORT, UPDATE_TIME, has_unseen_work, render,
};

const WRITER: &str = "npu-agent.io/written-by";
const PURPOSE: &str = "write the node info";
const PAUSE: Duration = Duration::from_secs(1);

pub fn name(node: &str) -> String {
    format!("{NAME_PREFIX}{node}")
}

fn is_ours(map: &ConfigMap) -> bool {
    map.annotations().contains_key(WRITER)
}

/// Deletes a node's ConfigMap if we wrote it, and says whether there was one.
pub async fn remove(maps: &kube::Api<ConfigMap>, node: &str) -> kube::Result<bool> {
    let only = ListParams::default().fields(&format!("metadata.name={}", name(node)));
    let ours = maps.list(&only).await?.iter().any(is_ours);
    if ours {
        maps.delete(&name(node), &DeleteParams::default()).await?;
    }
    Ok(ours)
}

pub(super) async fn withdraw(session: &Session) -> Result<bool, String> {
    let maps = session.config_maps(NAMESPACE);
    let removed = timeout(session.link.settings.answer_timeout, remove(&maps, &session.node)).await;
    removed.map_err(|late| late.to_string())?.map_err(|error| describe(&error))
}

/// `allowed` is what the node's label says. Where it says no, the ConfigMap may be NodeD's.
pub(super) async fn keep(
    session: Session,
    mut allowed: watch::Receiver<Option<bool>>,
) -> Result<Infallible> {
    let (link, name) = (&session.link, name(&session.node));
    let mut watched = session.config_map("watch the node info", NAMESPACE, &name);
    let (mut changes, mut delays) = (link.api.changes(), retries());
    // After a reboot no alarm is remembered, and that must not pass for a recovery.
    let mut snapshots = link.reader.snapshot.clone();
    let read = snapshots.wait_for(|it| it.alarms.contains_key(&Source::Host));
    tokio::select! {
        _ = timeout(link.settings.poll_interval * Source::Host.polls_to_forget(), read) => {}
        _ = allowed.wait_for(|it| *it == Some(false)) => {}
    }
    allowed.wait_for(Option::is_some).await?;
    let (maps, mut current) = (session.config_maps(NAMESPACE), watched.next().await?);
    loop {
        watched.refresh(&mut current);
        let (snapshot, on) = (link.reader.current(), *allowed.borrow() == Some(true));
        let spare = has_unseen_work(&snapshot, &link.api.pods().unwrap_or_default());
        let alarms = snapshot.alarms.get(&Source::Host).filter(|_| on);
        let report = alarms.and_then(|it| render(it, spare));
        let written = match report {
            Some(report) if !current.as_ref().is_some_and(|map| says(map, &report)) => {
                write(&session, &maps, current.as_ref(), report).await.map(Some)
            }
            None if current.as_ref().is_some_and(is_ours) => {
                link.api.write(PURPOSE, remove(&maps, &session.node)).await.map(|_| None)
            }
            _ => {
                link.api.report(PURPOSE, None);
                delays.reset();
                session.changed(&mut changes, watched.update(&mut current)).await?;
                continue;
            }
        };
        match written {
            Ok(written) => {
                current = written;
                sleep(PAUSE).await;
            }
            Err(_) => sleep(delays.jittered()).await,
        }
    }
}

fn says(map: &ConfigMap, report: &String) -> bool {
    let labelled = map.labels().get(LABEL.0).is_some_and(|value| value == LABEL.1);
    is_ours(map) && labelled && map.data.as_ref().and_then(|data| data.get(REPORT)) == Some(report)
}

async fn write(
    session: &Session,
    maps: &kube::Api<ConfigMap>,
    current: Option<&ConfigMap>,
    report: String,
) -> Result<ConfigMap, Option<u16>> {
    let (link, name, options) = (&session.link, name(&session.node), PostParams::default());
    let mut map = current.cloned().unwrap_or_default();
    // NodeD's would go with its DaemonSet.
    (map.metadata.name, map.metadata.owner_references) = (Some(name.clone()), None);
    map.labels_mut().insert(LABEL.0.to_owned(), LABEL.1.to_owned());
    map.annotations_mut().insert(WRITER.to_owned(), MANAGER.to_owned());
    let time = rfc3339(link.reader.clock.now());
    map.data = Some([(REPORT.to_owned(), report), (UPDATE_TIME.to_owned(), time)].into());
    match current {
        Some(_) => link.api.write(PURPOSE, maps.replace(&name, &options, &map)).await,
        None => link.api.write(PURPOSE, maps.create(&options, &map)).await,
    }
}
