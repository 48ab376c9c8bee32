//! What joins the chips to each other, watched beside the chips themselves.

use anyhow::Result;

use super::switches::ServerSwitches;
use super::{alarms, host_links};
use crate::config::{Program, Settings};
use crate::engine::Inbox;
use crate::views::Views;

pub async fn watch_fabric(settings: Settings, inbox: Inbox, views: Views) -> Result<()> {
    tokio::select! {
        ended = alarms::watch::<ServerSwitches>(&settings, &inbox, &views), if settings.program != Program::Exporter => ended,
        // Only the cluster's objects show these.
        ended = host_links::watch(&settings, &inbox, &views), if settings.node_name.is_some() => ended,
        else => std::future::pending().await,
    }
}
