//! Offers chips to kubelet, and learns from it which pod holds each.

mod absent;
mod inject;
mod leased;
mod plugin;
pub mod pod_resources;
pub mod quota_files;
mod registration;
mod volcano;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;

use npu_agent_api::Api;
use crate::config::Settings;
use npu_agent_engine::EngineHandle;
use npu_agent_engine::NodeReader;
use crate::{dra, mindcluster};

pub async fn serve(settings: Settings, api: Api, engine: EngineHandle, reader: NodeReader) -> Result<()> {
    match settings.dra && settings.registers() {
        true => serve_claims(settings, api, engine, reader).await,
        false => serve_plugins(settings, api, engine, reader).await,
    }
}

async fn serve_claims(settings: Settings, api: Api, engine: EngineHandle, reader: NodeReader) -> Result<()> {
    // A node without chips has no use for a driver.
    reader.snapshot.clone().wait_for(|snapshot| !snapshot.chips.is_empty()).await?;
    let (plugin_pods, from_plugin) = watch::channel(BTreeSet::new());
    let socket = settings.pod_resources_socket.clone();
    let follow = pod_resources::follow(socket, None, engine.clone(), reader.clone(), plugin_pods);
    tokio::select! {
        ended = dra::serve(settings, api, engine, reader, from_plugin) => ended,
        never = follow => match never {},
    }
}

/// Runs one device plugin for each resource that appears. One that goes stays, with an empty list.
async fn serve_plugins(settings: Settings, api: Api, engine: EngineHandle, reader: NodeReader) -> Result<()> {
    let mut snapshots = reader.snapshot.clone();
    let mut served = BTreeSet::new();
    let mut tasks = JoinSet::new();
    let volcano = settings
        .volcano
        .then(|| Arc::new(Mutex::new(volcano::VolcanoAllocator::new(&settings, api.clone()))));
    let injector = inject::Injector::start(&settings, &reader, &mut tasks);
    if !settings.kubelet {
        return absent::report_no_pods(settings, engine).await;
    }
    snapshots.wait_for(|snapshot| !snapshot.chips.is_empty()).await?;
    let socket = settings.pod_resources_socket.clone();
    let unread = watch::Sender::default();
    tasks.spawn(pod_resources::follow(
        socket,
        Some(api.clone()),
        engine.clone(),
        reader.clone(),
        unread,
    ));
    if let Some(root) = settings.soft_share_dir.clone() {
        tasks.spawn(quota_files::sweep(root, api, reader.clone()));
    }
    loop {
        let snapshot = reader.current();
        for resource in snapshot.resources() {
            if !settings.registers() || !served.insert(resource.to_owned()) {
                continue;
            }
            let placed = snapshot.chips_of(resource).all(|it| mindcluster::covers(&it.device));
            let offer = plugin::ResourcePlugin {
                resource: resource.to_owned(),
                engine: engine.clone(),
                reader: reader.clone(),
                injector: injector.clone(),
                volcano: volcano.clone().filter(|_| placed),
            };
            tasks.spawn(registration::maintain(settings.device_plugin_dir.clone(), offer));
        }
        tokio::select! {
            changed = snapshots.changed() => changed?,
            Some(ended) = tasks.join_next() => bail!("a kubelet task ended: {ended:?}"),
        }
    }
}
