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

use crate::api::Api;
use crate::config::Settings;
use crate::engine::Inbox;
use crate::views::Views;
use crate::{dra, mindcluster};

pub async fn serve(settings: Settings, api: Api, inbox: Inbox, views: Views) -> Result<()> {
    match settings.dra && settings.registers() {
        true => serve_claims(settings, api, inbox, views).await,
        false => serve_plugins(settings, api, inbox, views).await,
    }
}

async fn serve_claims(settings: Settings, api: Api, inbox: Inbox, views: Views) -> Result<()> {
    // A node without chips has no use for a driver.
    views.snapshot.clone().wait_for(|snapshot| !snapshot.chips.is_empty()).await?;
    let (plugin_pods, from_plugin) = watch::channel(BTreeSet::new());
    let socket = settings.pod_resources_socket.clone();
    let follow = pod_resources::follow(socket, None, inbox.clone(), views.clone(), plugin_pods);
    tokio::select! {
        ended = dra::serve(settings, api, inbox, views, from_plugin) => ended,
        never = follow => match never {},
    }
}

/// Runs one device plugin for each resource that appears. One that goes stays, with an empty list.
async fn serve_plugins(settings: Settings, api: Api, inbox: Inbox, views: Views) -> Result<()> {
    let mut snapshots = views.snapshot.clone();
    let mut served = BTreeSet::new();
    let mut tasks = JoinSet::new();
    let volcano = settings
        .volcano
        .then(|| Arc::new(Mutex::new(volcano::Handshake::new(&settings, api.clone()))));
    let injector = inject::Injector::start(&settings, &views, &mut tasks);
    if !settings.kubelet {
        return absent::vouch(settings, inbox).await;
    }
    snapshots.wait_for(|snapshot| !snapshot.chips.is_empty()).await?;
    let socket = settings.pod_resources_socket.clone();
    let unread = watch::Sender::default();
    tasks.spawn(pod_resources::follow(
        socket,
        Some(api.clone()),
        inbox.clone(),
        views.clone(),
        unread,
    ));
    if let Some(root) = settings.soft_share_dir.clone() {
        tasks.spawn(quota_files::sweep(root, api, views.clone()));
    }
    loop {
        let snapshot = views.current();
        for resource in snapshot.resources() {
            if !settings.registers() || !served.insert(resource.to_owned()) {
                continue;
            }
            let placed = snapshot.chips_of(resource).all(|it| mindcluster::covers(&it.device));
            let offer = plugin::Offer {
                resource: resource.to_owned(),
                inbox: inbox.clone(),
                views: views.clone(),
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
