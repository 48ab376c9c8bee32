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
use npu_agent_api::retries;
use npu_agent_engine::clock::rfc3339;
use npu_agent_model::{ChipView, Owner, PodName, Timestamp, pods};

/// Enough for every chip of the largest server and its pod to fail at once.
const BURST: u32 = 32;
const INTERVAL: Duration = Duration::from_secs(6);
/// Beyond this the oldest are dropped, pods' before the node's.
/// The node's condition still tells the present state.
const MAX_QUEUED: usize = 128;
/// An API server that has just started forbids everything until it has read the roles. So only a
/// refusal that lasts, as a namespace's does while it is deleted, is believed.
const DOUBTED_REFUSALS: u32 = 10;
const POLLS_AFTER_REFUSAL: u32 = 3;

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
        let mut numbers = lease.items_on(&chip.device.id).map(|part| part.number);
        matches!(lease.owner, Owner::Claim { .. })
            && numbers.any(|number| number.is_none_or(|n| own.iter().any(|it| it.number == n)))
    });
    let vnpus = own.iter().map(|it| format!("vNPU {}", it.id));
    let all: Vec<_> = vnpus.chain(claims.map(|lease| lease.owner.to_string())).collect();
    if all.is_empty() { String::new() } else { format!(" (this pod has {})", all.join(", ")) }
}

fn oldest(queue: &VecDeque<Change>, for_pod: bool) -> Option<usize> {
    queue.iter().position(|it| it.pod.is_some() == for_pod)
}

/// The many pods of one shared chip must not hold up news of the next chip. A pod's Event needs
/// its UID, or `kubectl describe` would not show it.
fn take_next(queue: &mut VecDeque<Change>, pods_known: bool) -> Option<Change> {
    queue.remove(oldest(queue, false).or(pods_known.then_some(0))?)
}

pub async fn tell(session: Session) -> Result<Infallible> {
    let (queue, queued) = (Mutex::new(VecDeque::new()), Notify::new());
    let queue = || queue.lock().unwrap_or_else(PoisonError::into_inner);
    let notice = async {
        let (mut snapshots, mut told) = (session.link.reader.snapshot.clone(), BTreeMap::new());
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
                let unix_ms = began.unwrap_or(session.link.reader.clock.now()).unix_ms;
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
                    let dropped = oldest(&queue, true).unwrap_or(0);
                    queue.remove(dropped);
                }
                queued.notify_one();
            }
            snapshots.changed().await?;
        }
    };
    let send = async {
        // When the allowance would be whole again.
        let (mut rested, mut delays) = (Instant::now(), retries());
        let (mut changes, mut refusals) = (session.link.api.changes(), 0);
        loop {
            sleep_until(rested.checked_sub(INTERVAL * (BURST - 1)).unwrap_or_else(Instant::now))
                .await;
            let next = take_next(&mut queue(), session.link.api.pods().is_some());
            let Some(change) = next else {
                refusals = 0;
                tokio::select! {
                    () = queued.notified() => {}
                    changed = changes.next_pods() => changed?,
                }
                continue;
            };
            let outcome = create(&session, &change).await;
            refusals = if outcome == Err(Some(403)) { refusals + 1 } else { 0 };
            let pause = match outcome {
                Err(None | Some(401 | 429 | 500..)) => delays.jittered(),
                Err(Some(403)) if refusals <= DOUBTED_REFUSALS => {
                    session.link.settings.poll_interval * POLLS_AFTER_REFUSAL
                }
                // It exists now, or will never be accepted.
                _ => {
                    rested = rested.max(Instant::now()) + INTERVAL;
                    delays.reset();
                    continue;
                }
            };
            queue().push_front(change);
            sleep(pause).await;
        }
    };
    tokio::select! {
        ended = notice => ended,
        ended = send => ended,
    }
}

/// The error is the HTTP status, if there was one.
async fn create(session: &Session, change: &Change) -> Result<(), Option<u16>> {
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
    let time = rfc3339(Timestamp { unix_ms: change.unix_ms, ..Timestamp::default() });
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
    let Ok(event) = serde_json::from_value::<Event>(event) else { return Ok(()) };
    let events = kube::Api::namespaced(session.client.clone(), namespace);
    let options = PostParams::default();
    session.link.api.write("create events", events.create(&options, &event)).await.map(drop)
}
