//! The bounded queue of Events that wait for the API server. The node's come before those of pods.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

use crate::event::PendingEvent;

/// Beyond this the oldest Events are dropped, those of pods first. The node's condition still shows
/// the present state.
const CAPACITY: usize = 128;

#[derive(Default)]
pub struct EventQueue {
    events: Mutex<VecDeque<PendingEvent>>,
    added: Notify,
}

impl EventQueue {
    fn lock(&self) -> MutexGuard<'_, VecDeque<PendingEvent>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, new_events: Vec<PendingEvent>) {
        let mut events = self.lock();
        events.extend(new_events);
        while events.len() > CAPACITY {
            let oldest_of_a_pod = events.iter().position(|event| event.pod.is_some());
            events.remove(oldest_of_a_pod.unwrap_or(0));
        }
        self.added.notify_one();
    }

    pub async fn wait_for_addition(&self) {
        self.added.notified().await;
    }

    /// The node's Events go first, so that the many pods of one shared chip do not delay the news
    /// of the next chip. A pod's Event waits until `pods_known`, since `kubectl describe` only shows
    /// it if it has the pod's UID.
    pub fn take(&self, pods_known: bool) -> Option<PendingEvent> {
        let mut events = self.lock();
        match events.iter().position(|event| event.pod.is_none()) {
            Some(oldest_of_the_node) => events.remove(oldest_of_the_node),
            None if pods_known => events.pop_front(),
            None => None,
        }
    }

    /// Returns an Event that could not be created to the front of the queue.
    pub fn put_back(&self, event: PendingEvent) {
        self.lock().push_front(event);
    }
}
