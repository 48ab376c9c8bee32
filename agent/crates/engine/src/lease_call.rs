//! Ties new leases to the call of kubelet's that asked for them. If the call fails or is cancelled,
//! kubelet never learns of them, so they must not stay.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use npu_agent_model::{Input, Lease, LeaseError, LeaseRefusal, LeasedDevice};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

use crate::handle::{EngineHandle, Message};

const LEASE_RETRY: Duration = Duration::from_millis(20);
/// A scheduler can give away a pod's room before the agent hears that the pod has ended. A lease
/// on occupied room waits this long for that news.
const OCCUPIED_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallId(pub u64);

/// When this is dropped, the leases that it has created and not confirmed end. A lease that was
/// there before it never does, since a running pod may have that.
pub struct LeaseCall {
    engine: EngineHandle,
    id: CallId,
    confirmed: Vec<String>,
}

impl LeaseCall {
    pub(crate) fn new(engine: EngineHandle, id: CallId) -> Self {
        Self { engine, id, confirmed: Vec::new() }
    }

    /// Returns the lease's devices, in order, once it is on disk and its vNPUs exist. By then the
    /// snapshot shows it. A new lease that fails, or takes longer than `limit`, is undone.
    pub async fn lease(
        &self,
        lease: Lease,
        limit: Duration,
    ) -> Result<Vec<LeasedDevice>, LeaseError> {
        let Self { engine, id, .. } = self;
        let started = Instant::now();
        let error = loop {
            let answer = engine.ask(|reply| Message::Lease(*id, Box::new(lease.clone()), reply));
            match answer.await.map_err(|error| LeaseError::Failed(error.to_string()))? {
                Ok(devices) => {
                    engine.request_pod_listing();
                    return Ok(devices);
                }
                Err(LeaseRefusal::Pending(_)) if started.elapsed() < limit => {}
                Err(LeaseRefusal::Occupied(_)) if started.elapsed() < limit.min(OCCUPIED_WAIT) => {
                    engine.request_pod_listing();
                }
                Err(
                    LeaseRefusal::Pending(error)
                    | LeaseRefusal::Occupied(error)
                    | LeaseRefusal::Final(error),
                ) => break error,
            }
            sleep(LEASE_RETRY).await;
        };
        engine.send([Input::Abandoned(lease.key)]).await;
        // The caller may go on to read the snapshot, which must not show the lease any more.
        let _ = engine.ping().await;
        Err(error)
    }

    /// Keeps the leases with these keys. Nothing may be awaited between this and the answer to kubelet.
    pub fn confirm(mut self, keys: Vec<String>) {
        self.confirmed = keys;
    }
}

impl Drop for LeaseCall {
    fn drop(&mut self) {
        let ended = Message::CallEnded(self.id, std::mem::take(&mut self.confirmed));
        let engine = self.engine.clone();
        // The engine's queue may be full, and a drop cannot wait.
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move { engine.post(ended).await });
        }
    }
}

/// The leases that no call has confirmed yet, each with the calls that are asking for it. There can
/// be several, since kubelet's retry can overtake the end of the call that it gave up on.
#[derive(Default)]
pub(crate) struct UnconfirmedLeases(BTreeMap<String, BTreeSet<CallId>>);

impl UnconfirmedLeases {
    /// `exists` says whether the node had the lease before the call asked.
    pub fn asked(&mut self, call: CallId, key: &str, exists: bool) {
        if !exists || self.0.contains_key(key) {
            self.0.entry(key.to_owned()).or_default().insert(call);
        }
    }

    /// Returns the keys of the leases that must end with the call.
    pub fn call_ended(&mut self, call: CallId, confirmed: &[String]) -> Vec<String> {
        self.0.retain(|key, _| !confirmed.contains(key));
        let unwanted = self.0.extract_if(.., |_, calls| calls.remove(&call) && calls.is_empty());
        unwanted.map(|(key, _)| key).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: CallId = CallId(1);
    const RETRY: CallId = CallId(2);

    fn asked_by_both() -> UnconfirmedLeases {
        let mut leases = UnconfirmedLeases::default();
        leases.asked(FIRST, "a", false);
        leases.asked(RETRY, "a", true);
        leases
    }

    #[test]
    fn a_new_lease_ends_with_the_last_call_that_asks_for_it() {
        let mut leases = asked_by_both();
        assert!(leases.call_ended(FIRST, &[]).is_empty());
        assert_eq!(leases.call_ended(RETRY, &[]), ["a"]);
    }

    #[test]
    fn a_lease_that_one_call_has_confirmed_outlasts_every_other() {
        let mut leases = asked_by_both();
        assert!(leases.call_ended(RETRY, &["a".to_owned()]).is_empty());
        assert!(leases.call_ended(FIRST, &[]).is_empty());
        leases.asked(CallId(3), "a", true);
        assert!(leases.call_ended(CallId(3), &[]).is_empty());
    }
}
