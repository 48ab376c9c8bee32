//! Limits the connections to a Unix socket, so that clients which connect and stay silent can
//! neither use up the process's file descriptors nor keep others out.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};
use tokio::time::{Instant, sleep, sleep_until};

/// Kubelet needs one or two. Each takes two file descriptors.
const MAX_CONNECTIONS: usize = 16;
/// How long a connection is safe after its last activity. Without that grace, the connections of a
/// burst would close each other. It also sets the rate at which a flood makes way.
const IDLE_GRACE: Duration = Duration::from_millis(50);
const BUSY_GRACE: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct BoundedListener {
    listener: UnixListener,
    /// Oldest first.
    open: Vec<Weak<Connection>>,
}

/// Holds a connection's place until it is dropped.
pub struct Connection {
    /// A second descriptor, with which the listener can end a stream that another task owns.
    socket: net::UnixStream,
    activity: Mutex<Activity>,
}

#[derive(Clone, Copy)]
struct Activity {
    has_called: bool,
    open_calls: usize,
    /// When the client connected, or a call last began or ended.
    changed: Instant,
}

/// Marks its connection as busy until it is dropped.
pub struct Call(Arc<Connection>);

impl BoundedListener {
    pub fn new(listener: UnixListener) -> Self {
        Self { listener, open: Vec::new() }
    }

    /// Returns the next connection, after closing another if need be.
    pub async fn accept(&mut self) -> (UnixStream, Arc<Connection>) {
        loop {
            match self.try_accept().await {
                Ok(accepted) => return accepted,
                // The process may be out of file descriptors. Retrying at once would spin.
                Err(_) => sleep(ACCEPT_RETRY).await,
            }
        }
    }

    async fn try_accept(&mut self) -> io::Result<(UnixStream, Arc<Connection>)> {
        let (stream, _) = self.listener.accept().await?;
        while let Err(retry_at) = self.make_room() {
            sleep_until(retry_at).await;
        }
        let connection = Arc::new(Connection {
            socket: stream.as_fd().try_clone_to_owned()?.into(),
            activity: Mutex::new(Activity {
                has_called: false,
                open_calls: 0,
                changed: Instant::now(),
            }),
        });
        self.open.push(Arc::downgrade(&connection));
        Ok((stream, connection))
    }

    /// The error is when to try again.
    fn make_room(&mut self) -> Result<(), Instant> {
        self.open.retain(|connection| connection.strong_count() > 0);
        let open: Vec<_> = self.open.iter().filter_map(Weak::upgrade).collect();
        if open.len() < MAX_CONNECTIONS {
            return Ok(());
        }
        let activities: Vec<_> = open.iter().map(|connection| *connection.activity()).collect();
        let index = least_needed(&activities);
        let Activity { open_calls, changed, .. } = activities[index];
        let safe_until = changed + if open_calls == 0 { IDLE_GRACE } else { BUSY_GRACE };
        let now = Instant::now();
        if now < safe_until {
            // Another connection may end before then.
            return Err(safe_until.min(now + IDLE_GRACE));
        }
        let _ = open[index].socket.shutdown(Shutdown::Both);
        self.open.remove(index);
        Ok(())
    }
}

/// The connection to close: the one that has been idle longest, or else the newest. So an
/// established stream stays. Clients that have never called go first once they are the majority,
/// but not before, when they are probably newcomers.
fn least_needed(open: &[Activity]) -> usize {
    let never_called = open.iter().filter(|activity| !activity.has_called).count();
    let spare_callers = never_called > open.len() / 2;
    let idle = open.iter().enumerate().filter(|(_, activity)| activity.open_calls == 0);
    let longest_idle =
        idle.min_by_key(|(_, activity)| (spare_callers && activity.has_called, activity.changed));
    longest_idle.map_or(open.len() - 1, |(index, _)| index)
}

impl Connection {
    pub fn begin_call(self: &Arc<Self>) -> Call {
        let mut activity = self.activity();
        activity.has_called = true;
        activity.open_calls += 1;
        activity.changed = Instant::now();
        Call(self.clone())
    }

    fn activity(&self) -> MutexGuard<'_, Activity> {
        self.activity.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut activity = self.0.activity();
        activity.open_calls -= 1;
        activity.changed = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Oldest first: `s` is silent, `i` is idle after a call, and `b` is busy.
    fn closed_among(connections: &str) -> usize {
        let start = Instant::now();
        let activity = |(age, state)| Activity {
            has_called: state != 's',
            open_calls: usize::from(state == 'b'),
            changed: start + Duration::from_secs(age),
        };
        least_needed(&Vec::from_iter((0..).zip(connections.chars()).map(activity)))
    }

    #[test]
    fn a_flood_closes_its_own_connections_and_a_leak_does_not_close_a_newcomer() {
        assert_eq!(closed_among("bisss"), 2);
        assert_eq!(closed_among("biiis"), 1);
        assert_eq!(closed_among("bbbbb"), 4);
    }
}
