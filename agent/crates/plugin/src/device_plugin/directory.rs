//! Watches kubelet's directory of device plugin sockets.

use std::path::PathBuf;
use std::time::Duration;

use inotify::{EventStream, Inotify, WatchMask};
use npu_agent_engine::clock::until_tick;
use npu_kubelet::SocketIdentity;
use npu_kubelet::device_plugin::KUBELET_SOCKET;
use tokio::time::{sleep, timeout};
use tokio_stream::StreamExt;

/// The interval between checks while inotify cannot watch the directory.
const UNWATCHED_CHECK: Duration = Duration::from_millis(250);

pub struct PluginDirectory {
    path: PathBuf,
    /// The interval between checks while inotify reports nothing.
    check_interval: Duration,
    events: Option<EventStream<[u8; 1024]>>,
}

impl PluginDirectory {
    pub fn new(path: PathBuf, check_interval: Duration) -> Self {
        Self { path, check_interval, events: None }
    }

    /// It changes whenever kubelet restarts.
    pub fn kubelet_socket(&self) -> Option<SocketIdentity> {
        SocketIdentity::of(&self.path.join(KUBELET_SOCKET))
    }

    /// Returns when `condition` holds. The directory itself can be missing or be replaced, which a
    /// watch on it does not report, so the condition is also checked on a timer.
    pub async fn wait_until(&mut self, condition: impl Fn(&Self) -> bool) {
        loop {
            let watching = self.renew_watch();
            if condition(self) {
                return;
            }
            match &mut self.events {
                Some(events) if watching => {
                    let _ = timeout(until_tick(self.check_interval), events.next()).await;
                }
                _ => sleep(UNWATCHED_CHECK).await,
            }
        }
    }

    /// Returns whether the directory that is at the path now is being watched.
    fn renew_watch(&mut self) -> bool {
        if self.events.is_none() {
            self.events =
                Inotify::init().and_then(|inotify| inotify.into_event_stream([0; 1024])).ok();
        }
        let mask = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE;
        self.events.as_ref().is_some_and(|events| events.watches().add(&self.path, mask).is_ok())
    }
}
