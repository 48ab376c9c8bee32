//! Tells the core when a pod that has a lease has ended.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use npu_agent_api::{Api, Changes, Outcome, Reconciler, reconcile_loop};
use npu_agent_model::{Input, Owner, PodEnd, PodName};
use tokio::time::timeout;

use crate::context::Context;

const FETCH_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn watch_pod_ends(context: Context) -> Result<Infallible> {
    let changes = context.api.changes();
    reconcile_loop(PodEnds { context, changes, reported: BTreeSet::new() }).await
}

struct PodEnds {
    context: Context,
    changes: Changes,
    /// The UIDs of the pods whose end the core has been told of, and that still have a lease.
    reported: BTreeSet<String>,
}

impl Reconciler for PodEnds {
    async fn reconcile(&mut self) -> Result<Outcome> {
        let Context { api, engine, reader, .. } = &self.context;
        let snapshot = reader.current();
        let mut owners = BTreeMap::new();
        for lease in snapshot.leases.values() {
            if let Owner::Pod { uid, name, .. } = &lease.owner {
                owners.insert(uid, name);
            }
        }
        self.reported.retain(|uid| owners.contains_key(uid));
        let Some(pods) = api.pods() else { return Ok(Outcome::Settled) };

        let mut outcome = Outcome::Settled;
        for (uid, name) in owners {
            if self.reported.contains(uid) {
                continue;
            }
            let end = match pods.get(name).filter(|pod| pod.uid == *uid) {
                Some(pod) if pod.finished => PodEnd::Finished,
                Some(_) => continue,
                // The watch may not have shown the pod yet, so its absence there proves nothing.
                None => match confirm_end(api, uid, name).await {
                    Some(end) => end,
                    None => {
                        outcome = Outcome::Failed;
                        continue;
                    }
                },
            };
            engine.send([Input::PodEnded(uid.clone(), end)]).await;
            engine.request_pod_listing();
            self.reported.insert(uid.clone());
        }
        Ok(outcome)
    }

    async fn wait_for_change(&mut self) -> Result<()> {
        self.changes.next().await
    }
}

/// Asks the API server. `None` means that the pod has not ended, or that there was no answer.
async fn confirm_end(api: &Api, uid: &str, name: &PodName) -> Option<PodEnd> {
    let Ok(Ok(found)) = timeout(FETCH_TIMEOUT, api.fetch_pod(name)).await else { return None };
    match found.filter(|pod| pod.uid == uid) {
        Some(pod) => pod.finished.then_some(PodEnd::Finished),
        None => Some(PodEnd::Deleted),
    }
}
