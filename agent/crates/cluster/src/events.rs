//! Creates the queued Events in the API server, at a limited rate.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use kube::api::PostParams;
use npu_agent_api::status::{FIRST_SERVER_ERROR, FORBIDDEN, TOO_MANY_REQUESTS, UNAUTHORIZED};
use npu_agent_api::{
    Changes, Outcome, Reconciler, WriteResult, describe, is_forbidden, reconcile_loop,
};
use npu_agent_model::EvictPods;
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use crate::context::Context;
use crate::event::PendingEvent;
use crate::event_queue::EventQueue;

const PURPOSE: &str = "create events";
/// The rate limit lets this many Events through at once: enough for every chip of the largest
/// server, and a pod on each.
const BURST: u32 = 32;
/// After a burst, it lets one Event through in each such interval.
const INTERVAL: Duration = Duration::from_secs(6);
/// Events for reasons that only report have a lower limit of their own, and use up none of that one.
const REPORT_BURST: u32 = 16;
const REPORT_INTERVAL: Duration = Duration::from_secs(30);
/// An API server that has just started forbids everything until it has read the roles, so a
/// forbidden Event is retried this often. A refusal that lasts, as in a namespace that is being
/// deleted, drops the Event.
const RETRIES_WHEN_FORBIDDEN: u32 = 10;

pub async fn reconcile_events(context: Context, queue: EventQueue) -> Result<Infallible> {
    let writer = EventWriter {
        changes: context.api.changes(),
        context,
        queue,
        limit: RateLimit::new(BURST, INTERVAL),
        report_limit: RateLimit::new(REPORT_BURST, REPORT_INTERVAL),
        times_forbidden: 0,
        refusal_logged: false,
    };
    reconcile_loop(writer).await
}

struct RateLimit {
    burst: u32,
    interval: Duration,
    /// When it will allow a whole burst again.
    restored_at: Instant,
}

impl RateLimit {
    fn new(burst: u32, interval: Duration) -> Self {
        Self { burst, interval, restored_at: Instant::now() }
    }

    fn next_allowed(&self) -> Instant {
        self.restored_at.checked_sub(self.interval * (self.burst - 1)).unwrap_or_else(Instant::now)
    }

    fn count(&mut self) {
        self.restored_at = self.restored_at.max(Instant::now()) + self.interval;
    }
}

struct EventWriter {
    context: Context,
    queue: EventQueue,
    changes: Changes,
    limit: RateLimit,
    report_limit: RateLimit,
    /// How many attempts in a row the API server has forbidden.
    times_forbidden: u32,
    /// The log has said that the vendor's role forbids Events, and none has been created since.
    refusal_logged: bool,
}

impl Reconciler for EventWriter {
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
                Ok(Outcome::Failed)
            }
            Err(Some(FORBIDDEN)) if self.times_forbidden <= RETRIES_WHEN_FORBIDDEN => {
                Ok(Outcome::RepeatAfter(self.context.config.timing.intervals().event_retry))
            }
            // The Event exists, or will never be accepted.
            _ => {
                self.queue.remove(&event);
                if event.is_report() {
                    self.report_limit.count();
                } else {
                    self.limit.count();
                }
                Ok(Outcome::Settled)
            }
        }
    }

    /// Returns at once, since each pass waits for its own Event.
    async fn wait_for_change(&mut self) -> Result<()> {
        Ok(())
    }
}

impl EventWriter {
    /// Waits for the rate limit, and then for an Event that can be created.
    async fn next_event(&mut self) -> Result<PendingEvent> {
        sleep_until(self.limit.next_allowed()).await;
        let mut queued = self.queue.subscribe();
        loop {
            let pods_known = self.context.api.pods().is_some();
            let next_report = self.report_limit.next_allowed();
            let reports_allowed = next_report <= Instant::now();
            if let Some(event) = self.queue.next(pods_known, reports_allowed) {
                return Ok(event);
            }
            self.times_forbidden = 0;
            self.context.api.not_needed(PURPOSE);
            tokio::select! {
                changed = queued.changed() => changed?,
                changed = self.changes.next_pods() => changed?,
                () = sleep_until(next_report), if !reports_allowed => {}
            }
        }
    }

    async fn create(&mut self, event: &PendingEvent) -> WriteResult<()> {
        let Context { api, client, node_name, reader, .. } = &self.context;
        let evicts_pods = reader.recovery.evict_pods == EvictPods::On;
        // An Event that cannot be built is dropped, since a retry would fail too.
        let Ok(object) = event.to_object(node_name, api.pods().as_ref(), evicts_pods) else {
            return Ok(());
        };
        let events = kube::Api::namespaced(client.clone(), event.namespace());
        // The vendor's oldest roles allow no Events. That is how they are meant, so it is no problem.
        let request = async {
            match events.create(&PostParams::default(), &object).await {
                Err(error) if api.has_vendor_role && is_forbidden(&error) => Ok(Some(error)),
                outcome => outcome.map(|_| None),
            }
        };
        let Some(refusal) = api.write(PURPOSE, request).await? else {
            self.refusal_logged = false;
            return Ok(());
        };
        if self.times_forbidden >= RETRIES_WHEN_FORBIDDEN && !self.refusal_logged {
            warn!(why = describe(&refusal), "Events are forbidden, and are dropped");
            self.refusal_logged = true;
        }
        Err(Some(FORBIDDEN))
    }
}
