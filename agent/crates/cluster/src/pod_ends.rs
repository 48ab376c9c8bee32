//! Tells the core when a pod that has a lease has ended.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{sleep, timeout};

use super::{Link, Session};
use npu_agent_api::retries;
use npu_agent_model::{Input, Owner, PodEnd, PodName};

const FETCH_LIMIT: Duration = Duration::from_secs(5);

pub async fn follow(session: Session) -> Result<Infallible> {
    let link = &session.link;
    let (mut changes, mut delays) = (link.api.changes(), retries());
    let mut told = BTreeSet::new();
    loop {
        let snapshot = link.reader.current();
        let owners = snapshot.leases.values().filter_map(|lease| match &lease.owner {
            Owner::Pod { uid, name, .. } => Some((uid, name)),
            Owner::Claim { .. } => None,
        });
        let owners: BTreeMap<_, _> = owners.collect();
        told.retain(|uid| owners.contains_key(uid));
        let (pods, mut settled) = (link.api.pods(), true);
        for (uid, name) in owners {
            let Some(pods) = pods.as_ref().filter(|_| !told.contains(uid)) else { continue };
            let end = match pods.get(name).filter(|pod| pod.uid == *uid) {
                Some(pod) => pod.finished.then_some(PodEnd::Finished),
                None => {
                    let end = confirm(link, uid, name).await;
                    settled &= end.is_some();
                    end
                }
            };
            if let Some(end) = end {
                link.engine.send([Input::PodEnded(uid.clone(), end)]).await;
                link.reader.pods_changed.notify_one();
                told.insert(uid.clone());
            }
        }
        if settled {
            delays.reset();
            changes.next().await?;
        } else {
            sleep(delays.jittered()).await;
        }
    }
}

/// The watch may simply not have shown the pod yet, so its absence there proves nothing.
async fn confirm(link: &Link, uid: &str, name: &PodName) -> Option<PodEnd> {
    let found = timeout(FETCH_LIMIT, link.api.fetch_pod(name)).await.ok()?.ok()?;
    match found.filter(|pod| pod.uid == uid) {
        Some(pod) => pod.finished.then_some(PodEnd::Finished),
        None => Some(PodEnd::Deleted),
    }
}
