//! The faults that work must leave, with the pods that they hit, for alerts.
//!
//! A fault can begin and end between two scrapes, and its pod can be evicted before the next one.
//! So an entry outlasts its fault, and what it says is fixed when it is made. Each entry is one
//! alert, so there is one for each chip and namespace however many pods share the chip, and one
//! for each namespace if the cause is an alarm of the whole node.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use npu_agent_model::{
    Cause, ChipView, Impact, Moment, PodName, Policy, Snapshot, abridged, pods, printable,
};
use npu_hal::DeviceId;

/// How long an entry outlasts its fault. It covers several scrapes, and Alertmanager's grouping.
const KEPT_FOR: Duration = Duration::from_secs(5 * 60);
/// A chip has at most this many urgent entries, and as many others.
const MAX_PER_CHIP: usize = 8;

#[derive(Clone, Default)]
pub struct RecentFaults(Vec<RecentFault>);

#[derive(Clone)]
pub struct RecentFault {
    /// For an alarm of the whole node, the first chip that it hit.
    pub chip: DeviceId,
    /// The fault's code, or the kind of a reason that has none, such as `lost`.
    pub code: String,
    pub meaning: String,
    pub cordoned: bool,
    /// The first of its namespace's pods. Both names are empty if the chip had no pod.
    pub pod: PodName,
    /// The most pods of the namespace that it hit at one time.
    pub pod_count: usize,
    is_node_alarm: bool,
    latest_pods: BTreeSet<String>,
    last_seen: Moment,
}

/// The pods of one namespace on a faulty chip, or a faulty chip that has no pod.
struct Sighting<'a> {
    chip: &'a ChipView,
    worst: &'a Cause,
    namespace: String,
    pods: BTreeSet<String>,
}

impl RecentFaults {
    pub fn of<'a>(&'a self, chip: &'a DeviceId) -> impl Iterator<Item = &'a RecentFault> {
        self.0.iter().filter(move |fault| fault.chip == *chip)
    }

    pub fn expire(&mut self, now: Moment) {
        self.0.retain(|fault| now.since(fault.last_seen) < KEPT_FOR);
    }

    pub fn record(&mut self, snapshot: &Snapshot, policy: &Policy, now: Moment) {
        if snapshot.pause.is_some() {
            return;
        }
        for sighting in snapshot.chips.iter().flat_map(sightings) {
            match self.0.iter_mut().find(|fault| fault.covers(&sighting)) {
                Some(fault) => fault.renew(sighting.pods, now),
                None => self.add(RecentFault::new(sighting, policy, now)),
            }
        }
    }

    /// Older entries stay, so that a storm of codes cannot keep making new series and alerts.
    fn add(&mut self, new: RecentFault) {
        let alike = self.of(&new.chip).filter(|fault| fault.is_urgent() == new.is_urgent());
        if alike.count() < MAX_PER_CHIP {
            self.0.push(new);
        }
    }
}

impl RecentFault {
    fn new(sighting: Sighting, policy: &Policy, now: Moment) -> Self {
        let Sighting { chip, worst, namespace, pods } = sighting;
        // An escalation's own text says what its rule counted, and not what the code means.
        let of_code = match worst {
            Cause::Escalation { code, .. } => policy.meaning(*code),
            _ => None,
        };
        let meaning = of_code.map_or_else(|| worst.to_string(), str::to_owned);
        Self {
            chip: chip.device.id.clone(),
            code: code_of(worst),
            meaning: printable(&abridged(&meaning)),
            cordoned: is_cordoned(chip),
            pod: PodName { namespace, name: pods.first().cloned().unwrap_or_default() },
            pod_count: pods.len(),
            is_node_alarm: matches!(worst, Cause::NodeAlarm { .. }),
            latest_pods: pods,
            last_seen: now,
        }
    }

    fn is_urgent(&self) -> bool {
        self.pod_count > 0 && !self.cordoned
    }

    /// A further code, or the end of some of the pods, is no new entry while this code lasts.
    fn covers(&self, sighting: &Sighting) -> bool {
        let Sighting { chip, namespace, pods, .. } = sighting;
        let has_same_pods = pods.is_empty()
            || pods.contains(&self.pod.name)
            || !pods.is_disjoint(&self.latest_pods);
        self.pod.namespace == *namespace
            && (self.pod_count == 0) == pods.is_empty()
            && self.cordoned == is_cordoned(chip)
            && (self.is_node_alarm || (self.chip == chip.device.id && has_same_pods))
            && faults(chip).any(|cause| code_of(cause) == self.code)
    }

    fn renew(&mut self, pods: BTreeSet<String>, now: Moment) {
        // A node's alarm is seen once for each chip.
        if self.is_node_alarm && self.last_seen == now {
            self.latest_pods.extend(pods);
        } else {
            self.latest_pods = pods;
        }
        self.pod_count = self.pod_count.max(self.latest_pods.len());
        self.last_seen = now;
    }
}

fn sightings(chip: &ChipView) -> Vec<Sighting<'_>> {
    let Some(worst) = faults(chip).next() else { return Vec::new() };
    let mut by_namespace = BTreeMap::<String, BTreeSet<String>>::new();
    for pod in pods(&chip.holders) {
        by_namespace.entry(pod.namespace).or_default().insert(pod.name);
    }
    if by_namespace.is_empty() {
        by_namespace.insert(String::new(), BTreeSet::new());
    }
    by_namespace
        .into_iter()
        .map(|(namespace, pods)| Sighting { chip, worst, namespace, pods })
        .collect()
}

/// Worst first.
fn faults(chip: &ChipView) -> impl Iterator<Item = &Cause> {
    let harmful = chip.reasons.iter().filter(|reason| reason.impact == Impact::Evict);
    harmful.map(|reason| &reason.cause)
}

fn code_of(cause: &Cause) -> String {
    cause.coded().map_or_else(|| cause.kind().to_owned(), |(code, _)| code)
}

fn is_cordoned(chip: &ChipView) -> bool {
    let is_cordon = |cause: &Cause| matches!(cause, Cause::Cordon { .. } | Cause::AnnotationCordon);
    chip.reasons.iter().any(|reason| is_cordon(&reason.cause))
}

#[cfg(test)]
mod tests;
