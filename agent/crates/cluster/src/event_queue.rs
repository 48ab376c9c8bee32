//! The bounded queue of Events that wait for the API server. The node's come before those of pods,
//! and those for reasons that only report come last.

use tokio::sync::watch;

use crate::event::PendingEvent;

/// Beyond this the oldest Events are dropped: first reports, then those that tell a pod of its chip,
/// and then other pods' Events. The node's condition still shows the present state.
const CAPACITY: usize = 128;

/// Oldest first. An Event stays in it until it has been created.
#[derive(Clone, Default)]
pub struct EventQueue(watch::Sender<Vec<PendingEvent>>);

impl EventQueue {
    pub fn subscribe(&self) -> watch::Receiver<Vec<PendingEvent>> {
        self.0.subscribe()
    }

    pub fn add(&self, new_events: Vec<PendingEvent>) {
        self.0.send_modify(|events| {
            events.extend(new_events);
            while events.len() > CAPACITY {
                let repeats_the_node =
                    |event: &PendingEvent| event.is_about_a_pod() && !event.is_about_an_eviction();
                let oldest = events.iter().position(PendingEvent::is_report);
                let oldest = oldest.or_else(|| events.iter().position(repeats_the_node));
                let oldest =
                    oldest.or_else(|| events.iter().position(PendingEvent::is_about_a_pod));
                events.remove(oldest.unwrap_or(0));
            }
        });
    }

    /// The node's Events go first, so that the many pods of one shared chip do not delay the news
    /// of the next chip. A pod's Event waits until `pods_known`, since `kubectl describe` only shows
    /// it if it has the pod's UID.
    pub fn next(&self, pods_known: bool, reports_allowed: bool) -> Option<PendingEvent> {
        let events = self.0.borrow();
        let sendable = events.iter().filter(|event| {
            (pods_known || !event.is_about_a_pod()) && (reports_allowed || !event.is_report())
        });
        sendable.min_by_key(|event| (event.is_report(), event.is_about_a_pod())).cloned()
    }

    pub fn remove(&self, done: &PendingEvent) {
        self.0.send_modify(|events| events.retain(|event| event != done));
    }
}
