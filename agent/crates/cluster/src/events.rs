//! Creates an Event for each change of a chip's verdict, on the node and on each pod that has a part
//! of the chip.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use kube::api::PostParams;
use npu_agent_api::{Changes, Outcome, Reconciler, WriteResult, reconcile_loop};
use npu_agent_engine::NodeReader;
use npu_agent_model::{ChipView, Transition, Verdict};
use npu_hal::DeviceId;
use tokio::sync::broadcast::error::RecvError;
use tokio::time::{Instant, sleep_until};

use crate::context::Context;
use crate::event::PendingEvent;
use crate::event_queue::EventQueue;

/// The rate limit lets this many Events through at once: enough for every chip of the largest
/// server, and a pod on each.
const BURST: u32 = 32;
/// After a burst, it lets one Event through in each such interval.
const INTERVAL: Duration = Duration::from_secs(6);
/// An API server that has just started forbids everything until it has read the roles, so a
/// forbidden Event is retried this often. A refusal that lasts, as in a namespace that is being
/// deleted, drops the Event.
const RETRIES_WHEN_FORBIDDEN: u32 = 10;

const UNAUTHORIZED: u16 = 401;
const FORBIDDEN: u16 = 403;
const TOO_MANY_REQUESTS: u16 = 429;
const FIRST_SERVER_ERROR: u16 = 500;

pub async fn reconcile_events(context: Context) -> Result<Infallible> {
    let queue = EventQueue::default();
    let writer = EventWriter {
        context: &context,
        queue: &queue,
        changes: context.api.changes(),
        burst_restored_at: Instant::now(),
        times_forbidden: 0,
    };
    tokio::select! {
        ended = watch_verdicts(&context.reader, &queue) => ended,
        ended = reconcile_loop(writer) => ended,
    }
}

/// Queues the Events for each verdict that differs from the chip's last announced one.
async fn watch_verdicts(reader: &NodeReader, queue: &EventQueue) -> Result<Infallible> {
    let mut announced = BTreeMap::<DeviceId, Verdict>::new();
    let mut announce = |chip: &ChipView| {
        let before = announced.insert(chip.device.id.clone(), chip.verdict());
        if before.unwrap_or(Verdict::Fit) != chip.verdict() {
            queue.add(PendingEvent::all_for(chip, reader.clock.now()));
        }
    };
    loop {
        // Subscribe before reading the snapshot, so that no change falls between the two.
        let mut transitions = reader.transitions();
        for chip in &reader.current().chips {
            announce(chip);
        }
        loop {
            let batch = match transitions.recv().await {
                Ok(batch) => batch,
                // Start again from the snapshot, which is newer than the batches that are left.
                Err(RecvError::Lagged(_)) => break,
                Err(closed @ RecvError::Closed) => return Err(closed.into()),
            };
            for transition in batch.iter() {
                if let Transition::VerdictChanged { chip, .. } = transition {
                    announce(chip);
                }
            }
        }
    }
}

struct EventWriter<'a> {
    context: &'a Context,
    queue: &'a EventQueue,
    changes: Changes,
    /// When the rate limit will allow a whole burst again.
    burst_restored_at: Instant,
    /// How many attempts in a row the API server has forbidden.
    times_forbidden: u32,
}

impl Reconciler for EventWriter<'_> {
    /// Each pass tries to create one Event.
    async fn reconcile(&mut self) -> Result<Outcome> {
        let event = self.next_event().await?;
        let result = self.create(&event).await;
        if result == Err(Some(FORBIDDEN)) {
            self.times_forbidden += 1;
        } else {
            self.times_forbidden = 0;
        }
        match result {
            Err(None | Some(UNAUTHORIZED | TOO_MANY_REQUESTS | FIRST_SERVER_ERROR..)) => {
                self.queue.put_back(event);
                Ok(Outcome::Failed)
            }
            Err(Some(FORBIDDEN)) if self.times_forbidden <= RETRIES_WHEN_FORBIDDEN => {
                self.queue.put_back(event);
                Ok(Outcome::RepeatAfter(self.context.config.timing.intervals().event_retry))
            }
            // The Event exists, or will never be accepted.
            _ => {
                self.burst_restored_at = self.burst_restored_at.max(Instant::now()) + INTERVAL;
                Ok(Outcome::Settled)
            }
        }
    }

    /// Returns at once, since each pass waits for its own Event.
    async fn wait_for_change(&mut self) -> Result<()> {
        Ok(())
    }
}

impl EventWriter<'_> {
    /// Waits for the rate limit, and then for an Event that can be created.
    async fn next_event(&mut self) -> Result<PendingEvent> {
        let allowed_at = self.burst_restored_at.checked_sub(INTERVAL * (BURST - 1));
        sleep_until(allowed_at.unwrap_or_else(Instant::now)).await;
        loop {
            let pods_known = self.context.api.pods().is_some();
            if let Some(event) = self.queue.take(pods_known) {
                return Ok(event);
            }
            self.times_forbidden = 0;
            tokio::select! {
                () = self.queue.wait_for_addition() => {}
                changed = self.changes.next_pods() => changed?,
            }
        }
    }

    async fn create(&self, event: &PendingEvent) -> WriteResult<()> {
        let Context { api, client, node_name, .. } = self.context;
        // An Event that cannot be built is dropped, since a retry would fail too.
        let Ok(object) = event.to_object(node_name, api.pods().as_ref()) else { return Ok(()) };
        let events = kube::Api::namespaced(client.clone(), event.namespace());
        api.write("create events", events.create(&PostParams::default(), &object)).await?;
        Ok(())
    }
}
