//! Limits the number of open connections, and closes those that stall.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit};
use tokio::sync::{Notify, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::debug;

/// Each costs up to about 110 KiB in buffers, with TLS and the largest headers.
const MAX_CONNECTIONS: u32 = 80;
/// The time that a client has to read one answer and send its next request. It differs from the
/// usual scrape intervals, so that closing an idle connection does not race with its next request.
const STALL_LIMIT: Duration = Duration::from_secs(20);
/// A connection can be evicted once it has waited for its client for this long times the number of
/// slots. Without that grace, the connections of a burst would evict each other. Scaling it makes
/// stalled connections give way at one rate whatever the limit, which bounds a new client's wait.
const GRACE_PER_SLOT: Duration = Duration::from_micros(1500);
const EVICTION_RECHECK: Duration = Duration::from_millis(10);

/// Since when the server has waited for the client, or `None` while it works on a request.
type WaitingSince = Option<Instant>;

pub struct ConnectionLimiter {
    slots: u32,
    tasks: JoinSet<()>,
    open: Vec<OpenConnection>,
    slot_needed: Arc<AtomicBool>,
}

struct OpenConnection {
    peer: IpAddr,
    waiting: watch::Receiver<WaitingSince>,
    task: AbortHandle,
}

/// A connection's side of the limiter.
#[derive(Clone)]
pub struct Slot {
    waiting: watch::Sender<WaitingSince>,
    needed: Arc<AtomicBool>,
    closed: Arc<Notify>,
}

impl ConnectionLimiter {
    /// Leaves half of the process's file descriptors to the rest of the agent.
    pub fn within_file_limit() -> Result<Self> {
        let (files, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let slots = u32::try_from(files / 2).unwrap_or(MAX_CONNECTIONS).min(MAX_CONNECTIONS);
        Ok(Self { slots, tasks: JoinSet::new(), open: Vec::new(), slot_needed: Arc::default() })
    }

    /// Starts a connection, after making room for it if need be.
    pub async fn admit<F>(&mut self, peer: IpAddr, connection: impl FnOnce(Slot) -> F)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        self.forget_ended();
        if self.open.len() >= self.slots as usize {
            self.close_one().await;
        }
        let (sender, waiting) = watch::channel(Some(Instant::now()));
        let closed = Arc::new(Notify::new());
        let needed = self.slot_needed.clone();
        let connection = connection(Slot { waiting: sender, needed, closed: closed.clone() });
        let stalled = stalled(waiting.clone());
        let task = self.tasks.spawn(async move {
            tokio::select! {
                outcome = connection => if let Err(error) = outcome {
                    debug!(%peer, %error, "a connection failed");
                },
                () = stalled => debug!(%peer, "closed an idle or slow connection"),
                () = closed.notified() => debug!(%peer, "closed a connection that held an old page"),
            }
        });
        self.open.push(OpenConnection { peer, waiting, task });
    }

    /// Returns once a connection has closed, or `false` if none is open.
    pub async fn close_one(&mut self) -> bool {
        self.forget_ended();
        self.slot_needed.store(true, Ordering::Relaxed);
        let ended = loop {
            if let Some(connection) = self.eviction_candidate() {
                debug!(peer = %connection.peer, "evicted a connection");
                connection.task.abort();
            }
            if let Ok(ended) = timeout(EVICTION_RECHECK, self.tasks.join_next()).await {
                break ended;
            }
        };
        self.slot_needed.store(false, Ordering::Relaxed);
        ended.is_some()
    }

    fn forget_ended(&mut self) {
        while self.tasks.try_join_next().is_some() {}
        self.open.retain(|connection| !connection.task.is_finished());
    }

    /// The connection that has waited longest for its client, if its grace is over. Only the
    /// addresses with the most connections lose one, so that a flood costs other clients nothing.
    fn eviction_candidate(&self) -> Option<&OpenConnection> {
        let mut counts = HashMap::<IpAddr, usize>::new();
        for connection in &self.open {
            *counts.entry(connection.peer).or_default() += 1;
        }
        let most = counts.values().max();
        let of_busiest_peers =
            self.open.iter().filter(|connection| counts.get(&connection.peer) == most);
        let (since, connection) = of_busiest_peers
            .filter_map(|connection| Some(((*connection.waiting.borrow())?, connection)))
            .min_by_key(|(since, _)| *since)?;
        (since.elapsed() >= GRACE_PER_SLOT * self.slots).then_some(connection)
    }
}

impl Slot {
    /// Runs `work`. The time that it takes does not count as a stall of the client.
    pub async fn while_answering<T>(&self, work: impl Future<Output = T>) -> T {
        self.waiting.send_replace(None);
        let output = work.await;
        self.waiting.send_replace(Some(Instant::now()));
        output
    }

    pub fn close(&self) {
        self.closed.notify_one();
    }

    /// Whether a new connection is waiting for an open one to close.
    pub fn is_needed(&self) -> bool {
        self.needed.load(Ordering::Relaxed)
    }
}

/// Returns once the client has kept the server waiting for [`STALL_LIMIT`].
async fn stalled(waiting: watch::Receiver<WaitingSince>) {
    loop {
        let deadline = waiting.borrow().unwrap_or_else(Instant::now) + STALL_LIMIT;
        if deadline <= Instant::now() {
            return;
        }
        sleep_until(deadline).await;
    }
}
