//! Decides which connections stay open: none that stalls, and never too many.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::debug;

const MAX_SEATS: u32 = 1024;
/// For all that a client does between two answers. It is no usual scrape interval, so that closing
/// an idle connection does not race with its next request.
const STALL_LIMIT: Duration = Duration::from_secs(20);
/// Without a grace, a burst would evict itself. Scaling it with the seats fixes how fast stalled
/// connections make way, and so how long a newcomer waits.
const GRACE_PER_SEAT: Duration = Duration::from_millis(1);
const RECHECK: Duration = Duration::from_millis(10);

/// Since when we have waited for the client, or `None` while it waits for us.
type Waiting = Option<Instant>;

pub struct ConnectionLimiter {
    seats: u32,
    tasks: JoinSet<()>,
    members: Vec<Member>,
    seat_wanted: Arc<AtomicBool>,
}

struct Member {
    peer: IpAddr,
    waiting: watch::Receiver<Waiting>,
    task: AbortHandle,
}

/// A connection's place in the crowd.
#[derive(Clone)]
pub struct Seat {
    waiting: watch::Sender<Waiting>,
    wanted: Arc<AtomicBool>,
}

impl ConnectionLimiter {
    /// Leaves half of the process's file descriptors to the rest of the agent.
    pub fn within_file_limit() -> Result<Self> {
        let (files, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let seats = u32::try_from(files / 2).unwrap_or(MAX_SEATS).min(MAX_SEATS);
        Ok(Self { seats, tasks: JoinSet::new(), members: Vec::new(), seat_wanted: Arc::default() })
    }

    /// Starts a connection, after making room for it if need be.
    pub async fn admit<F>(&mut self, peer: IpAddr, connection: impl FnOnce(Seat) -> F)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        self.forget_ended();
        if self.members.len() >= self.seats as usize {
            self.free_a_seat().await;
        }
        let (sender, waiting) = watch::channel(Some(Instant::now()));
        let connection = connection(Seat { waiting: sender, wanted: self.seat_wanted.clone() });
        let stalled = stalled(waiting.clone());
        let task = self.tasks.spawn(async move {
            tokio::select! {
                ended = connection => if let Err(error) = ended {
                    debug!(%peer, %error, "a connection failed");
                },
                () = stalled => debug!(%peer, "closed an idle or slow connection"),
            }
        });
        self.members.push(Member { peer, waiting, task });
    }

    /// Returns once a connection has closed, or `false` if none is open.
    pub async fn free_a_seat(&mut self) -> bool {
        self.forget_ended();
        self.seat_wanted.store(true, Ordering::Relaxed);
        let ended = loop {
            if let Some(member) = self.slowest() {
                debug!(peer = %member.peer, "evicted a connection");
                member.task.abort();
            }
            if let Ok(ended) = timeout(RECHECK, self.tasks.join_next()).await {
                break ended;
            }
        };
        self.seat_wanted.store(false, Ordering::Relaxed);
        ended.is_some()
    }

    fn forget_ended(&mut self) {
        while self.tasks.try_join_next().is_some() {}
        self.members.retain(|member| !member.task.is_finished());
    }

    /// Only the addresses with the most connections lose one, so a flood costs others nothing.
    fn slowest(&self) -> Option<&Member> {
        let mut counts = HashMap::<IpAddr, usize>::new();
        for member in &self.members {
            *counts.entry(member.peer).or_default() += 1;
        }
        let most = counts.values().max();
        let (since, member) = (self.members.iter())
            .filter(|member| counts.get(&member.peer) == most)
            .filter_map(|member| Some(((*member.waiting.borrow())?, member)))
            .min_by_key(|(since, _)| *since)?;
        (since.elapsed() >= GRACE_PER_SEAT * self.seats).then_some(member)
    }
}

impl Seat {
    /// The time that our own work takes is not held against the client.
    pub async fn working<T>(&self, work: impl Future<Output = T>) -> T {
        self.waiting.send_replace(None);
        let done = work.await;
        self.waiting.send_replace(Some(Instant::now()));
        done
    }

    /// Whether a newcomer is waiting for a connection to close.
    pub fn is_wanted(&self) -> bool {
        self.wanted.load(Ordering::Relaxed)
    }
}

async fn stalled(waiting: watch::Receiver<Waiting>) {
    loop {
        let deadline = waiting.borrow().unwrap_or_else(Instant::now) + STALL_LIMIT;
        if deadline <= Instant::now() {
            return;
        }
        sleep_until(deadline).await;
    }
}
