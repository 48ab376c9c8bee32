//! One Event for each change of a chip's verdict, on the node and on each pod that has a part of it.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Event;
use kube::api::PostParams;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::Session;
use super::node_plan::summary;
use crate::api::retries;
use crate::clock::rfc3339;
use crate::core::{ChipView, Owner, PodName, Stamp, pods};

/// Enough for every chip of the largest server and its pod to fail at once.
const BURST: u32 = 32;
const INTERVAL: Duration = Duration::from_secs(6);
/// Beyond this the oldest are dropped, pods' before the node's.
/// The node's condition still tells the present state.
const MAX_QUEUED: usize = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
enum Verdict {
    #[default]
    Fit,
    NetworkUnhealthy,
    Withheld,
    Faulty,
}

#[derive(Clone, Hash)]
struct Change {
    verdict: Verdict,
    message: String,
    unix_ms: u64,
    pod: Option<(String, String)>,
}

fn verdict(chip: &ChipView) -> Verdict {
    match chip {
        _ if chip.must_leave() => Verdict::Faulty,
        _ if !chip.offered() => Verdict::Withheld,
        _ if !chip.network_healthy() => Verdict::NetworkUnhealthy,
        _ => Verdict::Fit,
    }
}

/// The vNPUs and claims through which a pod has the chip, if that can be told.
fn stake(chip: &ChipView, pod: &PodName) -> String {
    let own: Vec<_> = chip.partitions_of(pod).map(|it| &it.partition).collect();
    let claims = chip.leases.iter().filter(|lease| {
        let mut numbers = lease.parts_on(&chip.device.id).map(|part| part.number);
        matches!(lease.owner, Owner::Claim { .. })
            && numbers.any(|number| number.is_none_or(|n| own.iter().any(|it| it.number == n)))
    });
    let vnpus = own.iter().map(|it| format!("vNPU {}", it.id));
    let all: Vec<_> = vnpus.chain(claims.map(|lease| lease.owner.to_string())).collect();
    if all.is_empty() { String::new() } else { format!(" (this pod has {})", all.join(", ")) }
}

/// Takes the oldest that is, or is not, for a pod; or else the oldest of all.
fn take(queue: &mut VecDeque<Change>, for_pod: bool) -> Option<Change> {
    queue.remove(queue.iter().position(|it| it.pod.is_some() == for_pod).unwrap_or(0))
}

pub async fn tell(session: Session) -> Result<Infallible> {
    let (queue, queued) = (Mutex::new(VecDeque::new()), Notify::new());
    let queue = || queue.lock().unwrap_or_else(PoisonError::into_inner);
    let notice = async {
        let (mut snapshots, mut told) = (session.link.views.snapshot.clone(), BTreeMap::new());
        loop {
            for chip in &snapshots.borrow_and_update().chips {
                let verdict = verdict(chip);
                if told.insert(chip.device.id.clone(), verdict).unwrap_or_default() == verdict {
                    continue;
                }
                // From the reason's own start, so that a restarted agent makes the same Event again.
                let began = chip
                    .reasons
                    .first()
                    .filter(|_| verdict != Verdict::Fit)
                    .map(|reason| reason.since);
                let unix_ms = began.unwrap_or(session.link.views.clock.now()).unix_ms;
                let message =
                    summary(chip).unwrap_or_else(|| format!("{} is fit again", chip.device.id));
                let change = Change { verdict, message, unix_ms, pod: None };
                let mut queue = queue();
                queue.extend(pods(&chip.holders).into_iter().map(|pod| Change {
                    message: change.message.clone() + &stake(chip, &pod),
                    pod: Some((pod.namespace, pod.name)),
                    ..change
                }));
                queue.push_back(change);
                while queue.len() > MAX_QUEUED {
                    take(&mut queue, true);
                }
                queued.notify_one();
            }
            snapshots.changed().await?;
        }
    };
    let send = async {
        // When the allowance would be whole again.
        let (mut rested, mut delays) = (Instant::now(), retries());
        loop {
            // The many pods of one shared chip must not hold up news of the next chip.
            let next = take(&mut queue(), false);
            let Some(change) = next else {
                queued.notified().await;
                continue;
            };
            sleep_until(rested.checked_sub(INTERVAL * (BURST - 1)).unwrap_or_else(Instant::now))
                .await;
            rested = rested.max(Instant::now()) + INTERVAL;
            while !create(&session, &change).await {
                sleep(delays.jittered()).await;
            }
            delays.reset();
        }
    };
    tokio::select! {
        ended = notice => ended,
        ended = send => ended,
    }
}

/// Says whether the matter is closed.
async fn create(session: &Session, change: &Change) -> bool {
    let (namespace, object, advice) = match &change.pod {
        // Kubelet gives its own node events the name as UID, and kubectl looks for that.
        None => ("default", json!({"kind": "Node", "name": session.node, "uid": session.node}), ""),
        Some((namespace, name)) => {
            let known = PodName { namespace: namespace.clone(), name: name.clone() };
            let uid = session.link.api.pods().and_then(|pods| Some(pods.get(&known)?.uid.clone()));
            let advice = if change.verdict == Verdict::Faulty {
                ". Kubelet will not evict this pod"
            } else {
                ""
            };
            (
                &**namespace,
                json!({"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid}),
                advice,
            )
        }
    };
    let mut hasher = DefaultHasher::new();
    (&session.node, change).hash(&mut hasher);
    let time = rfc3339(Stamp { unix_ms: change.unix_ms, ..Stamp::default() });
    let event = json!({
        "metadata": {"name": format!("npu-agent.{:016x}", hasher.finish())},
        "involvedObject": object,
        "type": if change.verdict == Verdict::Fit { "Normal" } else { "Warning" },
        "reason": format!("NPU{:?}", change.verdict),
        "message": format!("{}{advice}", change.message),
        "source": {"component": "npu-agent", "host": session.node},
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    });
    let Ok(event) = serde_json::from_value::<Event>(event) else { return true };
    let events = kube::Api::namespaced(session.client.clone(), namespace);
    match session
        .link
        .api
        .write("create events", events.create(&PostParams::default(), &event))
        .await
    {
        Err(None | Some(401 | 429 | 500..)) => false,
        // It exists already, or will never be accepted.
        Ok(_) | Err(Some(_)) => true,
    }
}
