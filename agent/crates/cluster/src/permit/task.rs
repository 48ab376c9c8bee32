//! Gets and refreshes a permit while the core wants one. At other times it makes no request.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::{ListParams, PostParams};
use npu_agent_api::status::CONFLICT;
use npu_agent_api::{describe, listing};
use npu_agent_engine::Backoff;
use npu_agent_model::{
    Input, Intervals, Moment, Permit, PermitNeed, PermitRefusal, abridged, format_duration,
};
use tokio::time::{sleep, timeout};
use tracing::info;

use super::census::{ALWAYS_ALLOWED, Census, LABEL};
use super::slots::{self, Claim, GRANT, Slots};
use crate::context::Context;

const READ_SLOTS: &str = "read the eviction slots";
const WRITE_SLOT: &str = "write an eviction slot";
const COUNT_NODES: &str = "count the faulty nodes";
const NO_ANSWER: &str = "the API server did not answer";

/// A node that has not acted after this long gives its slot back, and asks for none for as long.
const MAX_UNUSED: Duration = Duration::from_secs(60);
/// The core knows the outcome of an eviction within this time, or counts it as a use.
const LONGEST_EVICTION: Duration = Duration::from_secs(25);
/// How many free slots a node tries in one pass, if other nodes take them first.
const MAX_RACES: usize = 3;
/// A slot that cannot be given back in this many attempts is left to expire.
const GIVE_BACK_ATTEMPTS: usize = 4;

pub async fn keep_permit(context: Context) -> Result<Infallible> {
    let mut snapshots = context.reader.snapshot.clone();
    loop {
        snapshots.wait_for(|snapshot| snapshot.permit_need.wanted).await?;
        Request::new(&context).serve().await?;
        for purpose in [READ_SLOTS, WRITE_SLOT, COUNT_NODES] {
            context.api.not_needed(purpose);
        }
    }
}

/// One period in which the core wants a permit.
struct Request<'a> {
    context: &'a Context,
    intervals: Intervals,
    uses_at_start: u64,
    is_granted: bool,
    /// The slot that is to be given back unless the node acts, and when it was first claimed.
    claim: Option<(Claim, Moment)>,
    /// The number of other NPU nodes and when it was read. It changes slowly, and costs the most.
    other_nodes: Option<(usize, Moment)>,
}

enum Denial {
    Refused(PermitRefusal),
    /// This node's own count, which it leaves on its slot for the others.
    Counted(Census),
    Unused,
}

impl From<PermitRefusal> for Denial {
    fn from(refusal: PermitRefusal) -> Self {
        Self::Refused(refusal)
    }
}

impl<'a> Request<'a> {
    fn new(context: &'a Context) -> Self {
        Self {
            context,
            intervals: context.config.timing.intervals(),
            uses_at_start: context.reader.current().permit_need.uses,
            is_granted: false,
            claim: None,
            other_nodes: None,
        }
    }

    fn now(&self) -> Moment {
        self.context.reader.clock.now().at
    }

    fn need(&self) -> PermitNeed {
        self.context.reader.current().permit_need
    }

    fn has_begun(&self) -> bool {
        self.need().uses != self.uses_at_start
    }

    async fn serve(&mut self) -> Result<()> {
        let mut snapshots = self.context.reader.snapshot.clone();
        let mut backoff =
            Backoff::new(self.intervals.permit_retry_first, self.intervals.permit_retry_longest);
        loop {
            // Counted from before the requests, so that a slow answer cannot lengthen the grant.
            let until = self.now() + GRANT;
            let pause = match self.check().await {
                Ok(()) => {
                    self.tell(Permit::Granted { until }).await?;
                    self.is_granted = true;
                    backoff.reset();
                    self.intervals.permit_refresh.min(GRANT / 2)
                }
                Err(Denial::Refused(refusal)) => {
                    self.revoke(Permit::Refused(refusal), None).await?;
                    backoff.jittered()
                }
                Err(Denial::Counted(census)) => {
                    self.revoke(Permit::Refused(census.refusal()), Some(census)).await?;
                    backoff.jittered()
                }
                Err(Denial::Unused) => {
                    let time = format_duration(MAX_UNUSED);
                    let why =
                        format!("this node did not use its slot for {time}, so others go first");
                    self.revoke(Permit::Refused(PermitRefusal::Limit(why)), None).await?;
                    MAX_UNUSED
                }
            };
            let unwanted = snapshots.wait_for(|snapshot| !snapshot.permit_need.wanted);
            if timeout(pause, async { unwanted.await.map(drop) }).await.is_ok() {
                return self.revoke(Permit::Absent, None).await;
            }
        }
    }

    /// Returns once the snapshot shows all that the core did under the previous permit.
    async fn tell(&self, permit: Permit) -> Result<()> {
        self.context.engine.send([Input::Permit(permit)]).await;
        self.context.engine.ping().await?;
        Ok(())
    }

    /// The slot comes first, so that only its holders list the nodes. A node that has begun leaves
    /// its slot to expire, and goes on for as long as the count allows.
    async fn check(&mut self) -> Result<(), Denial> {
        if !self.has_begun() {
            if self.claim.as_ref().is_some_and(|(_, since)| self.now().since(*since) >= MAX_UNUSED)
            {
                return Err(Denial::Unused);
            }
            self.hold_slot().await?;
        }
        match self.count_nodes().await? {
            Some(census) if census.is_too_many() => Err(Denial::Counted(census)),
            _ => Ok(()),
        }
    }

    async fn hold_slot(&mut self) -> Result<(), PermitRefusal> {
        let Context { config, node_name, .. } = self.context;
        let slots = self.read_slots().await?;
        // The server's time is in whole seconds.
        let max_age = self.intervals.shared_node_count.max(Duration::from_secs(1));
        if let Some(census) = slots.recent_count(max_age) {
            return Err(census.refusal());
        }
        let mut choices = slots.choices(node_name);
        if choices.is_empty() {
            return Err(slots.refusal(&config.evict_slots));
        }
        // Nodes that ask at the same time should not all try the same slot first.
        let first = node_name.bytes().map(usize::from).sum::<usize>() % choices.len();
        choices.rotate_left(first);
        for (claim, lease) in choices.into_iter().take(MAX_RACES) {
            // A write that gets no answer may still have taken the slot, so it is noted first.
            let earlier = self.claim.clone().filter(|(earlier, _)| earlier.slot == claim.slot);
            let is_new = earlier.is_none();
            self.claim = earlier.or(Some((claim, self.now())));
            if self.write_slot(&lease).await? {
                if is_new {
                    info!(slot = lease.name_any(), "holding an eviction slot");
                }
                return Ok(());
            }
            if is_new {
                self.claim = None;
            }
        }
        Err(PermitRefusal::Limit("other nodes took the free slots of evict-limit first".to_owned()))
    }

    /// Ends any grant, and then gives the slot back unless the node has acted.
    async fn revoke(&mut self, permit: Permit, too_many: Option<Census>) -> Result<()> {
        self.tell(permit).await?;
        if std::mem::take(&mut self.is_granted) {
            // An eviction that was sent under the grant may still succeed.
            let mut snapshots = self.context.reader.snapshot.clone();
            let is_settled = snapshots.wait_for(|snapshot| {
                !snapshot.permit_need.wanted || snapshot.permit_need.uses != self.uses_at_start
            });
            let _ = timeout(LONGEST_EVICTION, is_settled).await;
        }
        if self.has_begun() {
            // The slot is left to expire. To go on after this pause, the node needs one again.
            self.uses_at_start = self.need().uses;
            self.claim = None;
        }
        let Some((claim, _)) = self.claim.clone() else { return Ok(()) };
        let mut backoff = npu_agent_api::retries();
        for attempt in 0..GIVE_BACK_ATTEMPTS {
            if attempt > 0 {
                sleep(backoff.jittered()).await;
            }
            if self.give_back(&claim, too_many).await == Ok(true) {
                self.claim = None;
                break;
            }
        }
        Ok(())
    }

    async fn give_back(
        &self,
        claim: &Claim,
        too_many: Option<Census>,
    ) -> Result<bool, PermitRefusal> {
        let slots = self.read_slots().await?;
        let Some(lease) = slots.given_back(claim, &self.context.node_name, too_many) else {
            return Ok(true);
        };
        let is_written = self.write_slot(&lease).await?;
        if is_written && claim.held_before.is_none() {
            info!(slot = claim.slot, "gave an unused eviction slot back");
        }
        Ok(is_written)
    }

    fn leases(&self) -> kube::Api<Lease> {
        let namespace = &self.context.config.evict_slots.namespace;
        kube::Api::namespaced(self.context.client.clone(), namespace)
    }

    async fn read_slots(&self) -> Result<Slots, PermitRefusal> {
        let config = &self.context.config;
        let (leases, selection) = (self.leases(), slots::selection(&config.evict_slots));
        let (listed, now) =
            self.read(READ_SLOTS, listing::list_with_time(&leases, &selection)).await?;
        let now = now.ok_or_else(|| unknown(READ_SLOTS, "the API server sent no Date header"))?;
        Ok(Slots::new(listed, &config.evict_slots, config.recovery.evict_limit, now))
    }

    /// Returns `false` if the Lease has changed since it was read.
    async fn write_slot(&self, lease: &Lease) -> Result<bool, PermitRefusal> {
        let mut why = NO_ANSWER.to_owned();
        let request = async {
            let written =
                self.leases().replace(&lease.name_any(), &PostParams::default(), lease).await;
            written.inspect_err(|error| why = describe(error))
        };
        match self.context.api.write(WRITE_SLOT, request).await {
            Ok(_) => Ok(true),
            Err(Some(CONFLICT)) => Ok(false),
            Err(_) => Err(unknown(WRITE_SLOT, &why)),
        }
    }

    /// `None` if so few nodes are affected that the size of the cluster does not matter.
    async fn count_nodes(&mut self) -> Result<Option<Census>, PermitRefusal> {
        let affected = self.count_other_nodes(&format!("{LABEL}=true")).await?;
        if affected < ALWAYS_ALLOWED {
            return Ok(None);
        }
        let now = self.now();
        let others = match self.other_nodes {
            Some((others, read)) if now.since(read) < self.intervals.node_total => others,
            _ => {
                let others = self.count_other_nodes(LABEL).await?;
                self.other_nodes = Some((others, now));
                others
            }
        };
        Ok(Some(Census::with_own_node(affected, others)))
    }

    async fn count_other_nodes(&self, labels: &str) -> Result<usize, PermitRefusal> {
        let nodes = kube::Api::<Node>::all(self.context.client.clone());
        let others = format!("metadata.name!={}", self.context.node_name);
        let selection = ListParams::default().labels(labels).fields(&others);
        self.read(COUNT_NODES, listing::count(&nodes, &selection)).await
    }

    async fn read<T>(
        &self,
        purpose: &'static str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, PermitRefusal> {
        let mut why = NO_ANSWER.to_owned();
        let request = async { request.await.inspect_err(|error| why = describe(error)) };
        let answer = self.context.api.read(purpose, request).await;
        answer.map_err(|_| unknown(purpose, &why))
    }
}

fn unknown(purpose: &str, why: &str) -> PermitRefusal {
    PermitRefusal::Unknown(format!("cannot {purpose}: {}", abridged(why)))
}
