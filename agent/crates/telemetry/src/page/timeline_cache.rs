//! Keeps the timeline between requests. Reading the history parses all of its files, while an open
//! page asks every second, and anyone may ask more often.

use std::sync::Arc;
use std::time::Duration;

use npu_agent_history::History;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout};

use super::timeline::Timeline;

/// After a read, the next waits this many times as long as that one took, within the bounds below.
const PAUSE_FACTOR: u32 = 50;
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
/// The request that starts a read waits this long for it, and then gets the previous timeline.
const READ_WAIT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct TimelineCache {
    timeline: watch::Sender<Arc<Timeline>>,
    /// Locked while a read is under way.
    last_read: Arc<Mutex<Option<LastRead>>>,
}

struct LastRead {
    /// `None` if the read failed.
    revision: Option<u64>,
    pause_ends: Instant,
}

impl LastRead {
    fn is_due_again(&self, revision: u64, now: Instant) -> bool {
        self.revision != Some(revision) && now >= self.pause_ends
    }
}

impl TimelineCache {
    pub async fn get(&self, history: &History) -> Arc<Timeline> {
        let (revision, begun) = (history.revision(), Instant::now());
        if history.is_stored()
            && let Ok(mut last_read) = self.last_read.clone().try_lock_owned()
            && last_read.as_ref().is_none_or(|last| last.is_due_again(revision, begun))
        {
            let (history, timeline) = (history.clone(), self.timeline.clone());
            // A task of its own, so that a client that leaves cannot cancel the pause.
            let read = tokio::spawn(async move {
                let report = history.read(Timeline::query()).await;
                let pause = (begun.elapsed() * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
                let revision = report.is_ok().then_some(revision);
                *last_read = Some(LastRead { revision, pause_ends: Instant::now() + pause });
                timeline.send_replace(Arc::new(report.map_or(Timeline::Unreadable, Timeline::of)));
            });
            let _ = timeout(READ_WAIT, read).await;
        }
        self.timeline.borrow().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_history_is_read_again_only_after_a_change_or_a_failure_and_a_pause() {
        let (now, later) = (Instant::now(), Instant::now() + SHORTEST_PAUSE);
        let read = LastRead { revision: Some(1), pause_ends: later };
        assert!(!read.is_due_again(1, later) && !read.is_due_again(2, now));
        assert!(read.is_due_again(2, later));
        let failed = LastRead { revision: None, pause_ends: later };
        assert!(!failed.is_due_again(1, now) && failed.is_due_again(1, later));
    }
}
