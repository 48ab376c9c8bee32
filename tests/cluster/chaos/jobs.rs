//! The pods that come and go, and our part as Volcano.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use fastrand::Rng;
use serde_json::{Value, json};

use super::Chips;
use super::api::{PODS, Report, items};
use super::processes::{Container, JOB_VARIABLE};
use super::run::{PATIENCE, Run};
use super::testbed::CHIPS;
use crate::node::{ASCEND910, chips, pod};

/// The start of the name of a job that runs until the host is switched off. It has no controller,
/// so its reset group is never emptied.
pub const RESIDENT: &str = "resident";
pub const READINESS_GATE: &str = "npu-agent.io/chips-healthy";
/// It keeps a deleted pod until we have seen who deleted it.
const FINALIZER: &str = "example.com/chaos";
const MAX_PODS: usize = 5;
const PACE: Duration = Duration::from_secs(1);

/// What the API server had at one time.
pub struct Cluster {
    pub report: Report,
    pub pods: BTreeMap<String, Value>,
}

pub struct Job {
    pub created: SystemTime,
    /// Volcano's choice. Without Volcano, only their number counts.
    pub asked: Chips,
    /// As it was first seen.
    pub container: Option<Container>,
    /// When that was.
    pub first_seen: Option<SystemTime>,
    /// It ends by itself, we have asked for its deletion, or it was rightly evicted.
    pub may_end: bool,
    pub evicted: bool,
}

pub struct Jobs<'a> {
    run: &'a Run,
    pub all: BTreeMap<String, Job>,
    changed: Instant,
    names_used: u64,
}

pub fn is_resident(name: &str) -> bool {
    name.starts_with(RESIDENT)
}

pub fn has_ended(pod: &Value) -> bool {
    pod["status"]["phase"] == "Failed" || pod["status"]["phase"] == "Succeeded"
}

pub fn is_deleted(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_string()
}

pub fn condition<'a>(pod: &'a Value, kind: &str) -> Option<&'a Value> {
    items(&pod["status"]["conditions"]).iter().find(|condition| condition["type"] == kind)
}

impl<'a> Jobs<'a> {
    pub fn new(run: &'a Run) -> Self {
        Self { run, all: BTreeMap::new(), changed: Instant::now(), names_used: 0 }
    }

    pub fn resident_chip(&self) -> Option<u32> {
        let (_, job) = self.all.iter().find(|(name, job)| is_resident(name) && !job.may_end)?;
        job.container.as_ref()?.chips.first().copied()
    }

    pub fn new_name(&mut self, start: &str) -> String {
        self.names_used += 1;
        format!("{start}-{}", self.names_used)
    }

    /// Keeps the list short in a long run. A recent job stays, since a request for its pod that
    /// got no answer can still take effect.
    pub fn forget_ended(&mut self, cluster: &Cluster) {
        let recent = SystemTime::now() - PATIENCE;
        self.all.retain(|name, job| cluster.pods.contains_key(name) || job.created > recent);
    }

    /// A brief pod ends by itself.
    pub fn create(&mut self, name: &str, asked: Chips, brief: bool) {
        let mut pod = pod(name, asked.len() as u32);
        let container = &mut pod["spec"]["containers"][0];
        container["command"] = json!(["sleep", if brief { "4" } else { "1000000" }]);
        container["env"] = json!([{"name": JOB_VARIABLE, "value": name}]);
        // After an outage of the API server, the scheduler can be minutes out of date.
        pod["spec"]["nodeName"] = json!("lab");
        pod["spec"]["readinessGates"] = json!([{"conditionType": READINESS_GATE}]);
        pod["metadata"]["finalizers"] = json!([FINALIZER]);
        if !is_resident(name) {
            pod["metadata"]["ownerReferences"] = json!([self.run.bed.controller]);
        }
        let created = SystemTime::now();
        let mut detail = format!("{name}, chips: {}", asked.len());
        if self.run.bed.volcano {
            let ids = chips(&Vec::from_iter(asked.iter().map(u32::to_string)).join(","));
            let time = created.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_nanos();
            pod["metadata"]["annotations"] =
                json!({ASCEND910: ids, "predicate-time": time.to_string()});
            detail = format!("{name} on {asked:?}");
        }
        self.run.step("CreatePod", &detail);
        self.all.entry(name.to_owned()).or_insert(Job {
            created,
            asked,
            container: None,
            first_seen: None,
            may_end: brief,
            evicted: false,
        });
        self.run.bed.request("POST", PODS, &pod.to_string());
    }

    pub fn delete(&mut self, name: &str, pod: &Value) {
        let (status, job) = (&pod["status"], self.all.get_mut(name).unwrap());
        job.may_end = true;
        if self.run.bed.request("DELETE", &format!("{PODS}/{name}"), "").is_some() {
            if status["phase"] == "Failed" {
                self.run.count("pods refused");
            }
            let state =
                ["phase", "message"].map(|field| status[field].as_str().unwrap_or_default());
            self.run.step("DeletePod", &format!("{name}: {}", state.join(" ")));
        }
    }

    /// Clears away what has ended or must make way, and then starts or deletes one pod.
    pub fn churn(&mut self, cluster: &Cluster, random: &mut Rng) {
        if self.changed.elapsed() < PACE {
            return;
        }
        self.changed = Instant::now();
        let draining = self.run.expected().draining.clone();
        let mut staying = Vec::new();
        for (name, pod) in
            cluster.pods.iter().filter(|(name, pod)| !is_resident(name) && !is_deleted(pod))
        {
            let container = self.all[name].container.as_ref();
            let in_the_way =
                container.is_some_and(|container| !container.chips.is_disjoint(&draining));
            match has_ended(pod) || in_the_way {
                true => self.delete(name, pod),
                false => staying.push((name, pod)),
            }
        }
        if staying.len() >= MAX_PODS || staying.len() > 2 && random.u8(..4) == 0 {
            let (name, pod) = random.choice(staying).unwrap();
            self.delete(name, pod);
        } else if let Some(asked) = self.choose(cluster, &draining, random) {
            let name = self.new_name("job");
            self.create(&name, asked, random.u8(..4) == 0);
        }
    }

    /// Now and then Volcano's picture is out of date, and it names chips that are busy or not offered.
    fn choose(&self, cluster: &Cluster, draining: &Chips, random: &mut Rng) -> Option<Chips> {
        let (count, mut free) = (random.usize(1..=2), cluster.report.list(""));
        if !self.run.bed.volcano {
            return draining.is_empty().then(|| (0..count as u32).collect());
        }
        if random.u8(..8) == 0 {
            free = (0..CHIPS).collect();
        } else {
            free.retain(|chip| cluster.pods.keys().all(|pod| !self.all[pod].asked.contains(chip)));
        }
        let chosen = random.choose_multiple(free.difference(draining).copied(), count);
        (!chosen.is_empty()).then(|| chosen.into_iter().collect())
    }
}
