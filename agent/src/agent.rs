//! Wires the agent's tasks together.

use std::net::SocketAddr;

use anyhow::{Context, Result, anyhow};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tracing::info;

use crate::config::Settings;
use crate::engine::Engine;
use crate::views::Views;
use crate::{admin, http, kubelet, probe};

pub struct Agent {
    pub views: Views,
    pub http_address: SocketAddr,
    tasks: JoinSet<Result<()>>,
}

impl Agent {
    pub async fn start(settings: Settings) -> Result<Self> {
        let listener = TcpListener::bind(settings.listen).await;
        let listener = listener.with_context(|| format!("cannot listen on {}", settings.listen))?;
        let http_address = listener.local_addr()?;
        let admin = admin::Server::bind(&settings.admin_socket)?;
        info!(version = env!("CARGO_PKG_VERSION"), http = %http_address, "starting");

        let (engine, inbox, views) = Engine::new(settings.timing());
        let mut tasks = JoinSet::new();
        tasks.spawn(probe::supervise(settings.clone(), inbox.clone(), views.clone()));
        tasks.spawn(engine.run());
        tasks.spawn(kubelet::serve(settings, inbox.clone(), views.clone()));
        tasks.spawn(http::serve(listener, inbox, views.clone()));
        tasks.spawn(admin.serve(views.clone(), http_address));
        Ok(Self { views, http_address, tasks })
    }

    /// Runs until `stop` ends. No task ends of its own accord, so one that does is a failure.
    pub async fn run_until(mut self, stop: impl Future<Output = Result<()>>) -> Result<()> {
        let outcome = tokio::select! {
            stopped = stop => stopped,
            Some(ended) = self.tasks.join_next() => ended?.and(Err(anyhow!("a task ended"))),
        };
        info!("stopping");
        // Dropping the tasks kills the probe and removes our sockets.
        self.tasks.shutdown().await;
        outcome
    }
}

/// Starts listening for SIGTERM and SIGINT at once; the future ends at the first.
pub fn termination() -> Result<impl Future<Output = Result<()>>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        }
    })
}
