//! The rules of the Leases that limit how many nodes begin to evict, without I/O.
//!
//! A node writes the time to its slot before each grant, until it has acted on one. So the slot's
//! `renewTime` is at most [`GRANT`] before the node began, and nobody else takes the slot for
//! [`SLOT_DURATION`] after that. Every time here is the API server's, so no node's clock matters.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;
use npu_agent_model::{PermitRefusal, SlotSet, abridged};

use super::census::Census;

/// At most `evict-limit` nodes begin in any period of this length.
pub const WINDOW: Duration = Duration::from_secs(300);
pub const GRANT: Duration = Duration::from_secs(20);
/// The window, the last grant, 10 s for an eviction under way, and 30 s by which the clocks of
/// several API servers may differ. The chart gives the Leases the same duration.
pub const SLOT_DURATION: Duration = Duration::from_secs(360);
/// On a slot that was given back because work must leave too many nodes. It holds the count.
const COUNT_ANNOTATION: &str = "npu-agent.io/too-many-nodes";

/// Selects the Leases of a set.
pub fn selection(set: &SlotSet) -> ListParams {
    ListParams::default().labels(&format!("app.kubernetes.io/name={}", set.name))
}

/// The slots as they were read at one time.
pub struct Slots {
    pub leases: Vec<Lease>,
    pub now: Timestamp,
}

/// A slot that this node has written to, or tried to, and how to undo that.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub slot: String,
    /// The slot's `renewTime`, if this node held it already. That may stand for evictions, even
    /// from before a restart of the agent, so the slot is then not freed.
    pub held_before: Option<Timestamp>,
}

impl Slots {
    /// Any Lease beyond the first `limit` of the set is ignored.
    pub fn new(mut listed: Vec<Lease>, set: &SlotSet, limit: u32, now: Timestamp) -> Self {
        let names = set.names(limit);
        listed.retain(|lease| names.contains(&lease.name_any()));
        Self { leases: listed, now }
    }

    /// The node that holds the slot, unless it is free or has expired.
    pub fn holder<'a>(&self, lease: &'a Lease) -> Option<&'a str> {
        let spec = lease.spec.as_ref()?;
        let stated = u64::try_from(spec.lease_duration_seconds.unwrap_or(0)).unwrap_or(0);
        let duration = SLOT_DURATION.max(Duration::from_secs(stated));
        let is_live = self.is_within(spec.renew_time.as_ref(), duration);
        spec.holder_identity.as_deref().filter(|holder| is_live && !holder.is_empty())
    }

    /// A time in the future is within any period.
    fn is_within(&self, time: Option<&MicroTime>, period: Duration) -> bool {
        time.is_some_and(|time| {
            self.now.duration_since(time.0).as_secs_f64() < period.as_secs_f64()
        })
    }

    /// A count of too many nodes that another agent has just made. Taking its word spares the API
    /// server a list of all nodes from each of them.
    pub fn recent_count(&self, max_age: Duration) -> Option<Census> {
        self.leases.iter().find_map(|lease| {
            let counted = lease.spec.as_ref()?.renew_time.as_ref()?;
            let census: Census = lease.annotations().get(COUNT_ANNOTATION)?.parse().ok()?;
            let is_recent = self.now.duration_since(counted.0).unsigned_abs() <= max_age;
            (is_recent && census.is_too_many()).then_some(census)
        })
    }

    /// The slots that `node` may write to, as they are to be written: its own, or else the free ones.
    /// Its own is renewed only for [`WINDOW`] after it was taken. Then the node competes again.
    pub fn choices(&self, node: &str) -> Vec<(Claim, Lease)> {
        let is_renewable = |lease: &&Lease| {
            let taken = lease.spec.as_ref().and_then(|spec| spec.acquire_time.as_ref());
            self.holder(lease) == Some(node) && self.is_within(taken, WINDOW)
        };
        if let Some(own) = self.leases.iter().find(is_renewable) {
            let mut renewed = own.clone();
            let before = spec(&mut renewed).renew_time.replace(MicroTime(self.now));
            let claim = Claim { slot: own.name_any(), held_before: before.map(|time| time.0) };
            return vec![(claim, renewed)];
        }
        let free = self.leases.iter().filter(|lease| self.holder(lease).is_none());
        free.map(|lease| {
            (Claim { slot: lease.name_any(), held_before: None }, self.taken(lease, node))
        })
        .collect()
    }

    fn taken(&self, free: &Lease, node: &str) -> Lease {
        let mut lease = free.clone();
        lease.annotations_mut().remove(COUNT_ANNOTATION);
        let spec = spec(&mut lease);
        spec.holder_identity = Some(node.to_owned());
        spec.acquire_time = Some(MicroTime(self.now));
        spec.renew_time = Some(MicroTime(self.now));
        lease
    }

    /// The claimed slot as it is to be written if the node has not acted, or `None` if the node
    /// does not hold it. `too_many` is the count that stopped the node, if one did.
    pub fn given_back(&self, claim: &Claim, node: &str, too_many: Option<Census>) -> Option<Lease> {
        let is_claimed =
            |lease: &&Lease| lease.name_any() == claim.slot && self.holder(lease) == Some(node);
        let mut lease = self.leases.iter().find(is_claimed)?.clone();
        if let Some(before) = claim.held_before {
            spec(&mut lease).renew_time = Some(MicroTime(before));
            return Some(lease);
        }
        if let Some(census) = too_many {
            lease.annotations_mut().insert(COUNT_ANNOTATION.to_owned(), census.to_string());
        }
        let spec = spec(&mut lease);
        spec.holder_identity = None;
        spec.acquire_time = None;
        spec.renew_time = Some(MicroTime(self.now));
        Some(lease)
    }

    /// Why there are no [`Self::choices`].
    pub fn refusal(&self, set: &SlotSet) -> PermitRefusal {
        if self.leases.is_empty() {
            return PermitRefusal::Unknown(format!(
                "the Lease {set}-0 and the other slots of evict-limit do not exist"
            ));
        }
        let holders: Vec<_> = self.leases.iter().filter_map(|lease| self.holder(lease)).collect();
        PermitRefusal::Limit(format!(
            "evict-limit is reached: every slot is held, by {}",
            abridged(&holders.join(", "))
        ))
    }
}

fn spec(lease: &mut Lease) -> &mut LeaseSpec {
    lease.spec.get_or_insert_default()
}
