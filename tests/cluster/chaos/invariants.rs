//! What must be true at every moment, judged by the kernel, kubelet, the driver and the API server.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use npu_hal_mock::Process;

use super::abuse::reset_group;
use super::jobs::{Cluster, Jobs, RESIDENT, condition, has_ended, is_deleted};
use super::stage::{Checkpoint, Container, PODS, Report, has_reason, items, numbers};
use super::{Chips, Deeds, Hold, Run};

const ONE_OWNER: &str = "no chip is in two containers";
const AS_ASKED: &str = "a container has the chips that it asked for";
const HOLD_AT_ADMISSION: &str = "no new pod gets a held chip";
const HOLD_AT_KUBELET: &str = "kubelet keeps a held chip out";
const HOLD_IN_REPORT: &str = "the ConfigMap keeps a held chip out";
const HOLD_IN_STATUS: &str = "status keeps each separation and cordon";
const RUNS_ON: &str = "a job's container runs on";
const POD_STAYS: &str = "a job's pod is not failed, restarted or deleted";
const NO_RESET: &str = "no reset hits a job";
const NO_EVICTION: &str = "only a chip with a grave fault is condemned";
const JUST_EVICTION: &str =
    "an evicted pod had a faulty chip, or one in a group that needed a reset";

/// A record that is dated this long after a hold was made from a state that had it.
const IN_FLIGHT: Duration = Duration::from_secs(2);
/// The agent can take this long to learn that a pod has ended.
const POD_END_LAG: Duration = Duration::from_secs(5);
/// An eviction can take effect this long after its fault has cleared, as when the API server stalls.
const EVICTION_LAG: Duration = Duration::from_secs(15);
const STATUS_PACE: Duration = Duration::from_secs(1);

pub struct Witness<'a> {
    run: &'a Run,
    pub jobs: Jobs<'a>,
    /// At the last look.
    pub containers: Vec<Container>,
    /// When kubelet was last seen to have given out each chip.
    last_allocated: BTreeMap<u32, SystemTime>,
    resets_seen: usize,
    status_read: Instant,
}

fn held_by(deeds: &Deeds, time: SystemTime) -> impl Iterator<Item = (&u32, &Hold)> {
    deeds.holds.iter().filter(move |(_, hold)| hold.since + IN_FLIGHT <= time)
}

impl<'a> Witness<'a> {
    pub fn new(run: &'a Run) -> Self {
        let (jobs, status_read) = (Jobs::new(run), Instant::now());
        Self {
            run,
            jobs,
            containers: Vec::new(),
            last_allocated: BTreeMap::new(),
            resets_seen: 0,
            status_read,
        }
    }

    /// Checks all that can be seen now. Returns the cluster, if its API server answers.
    pub fn look(&mut self) -> Option<Cluster> {
        let stage = &self.run.stage;
        let report = stage.report();
        // After the report, so that a reset which it tells of is known.
        self.check_resets();
        self.check_containers();
        self.check_holds_on_the_node();
        let report = report?;
        self.check_report(&report);
        let list = stage.get(PODS)?;
        let named = items(&list["items"])
            .iter()
            .map(|pod| (pod["metadata"]["name"].as_str().unwrap().to_owned(), pod.clone()));
        let cluster = Cluster { report, pods: named.collect() };
        self.check_evictions(&cluster);
        self.check_pods(&cluster);
        Some(cluster)
    }

    fn check_resets(&mut self) {
        let resets = self.run.stage.machine.state().unwrap().resets;
        for reset in &resets[self.resets_seen..] {
            self.run.say(&format!("the agent has reset {:?}", reset.chips));
            self.run.count("resets made");
            // A chip that boots is reported as lost.
            self.run.deeds().faulted.extend(&reset.chips);
            let mut hit = self.run.stage.containers();
            hit.retain(|container| {
                self.containers.contains(container)
                    && reset.chips.iter().any(|chip| container.chips.contains(chip))
            });
            let harmless = hit.is_empty() && reset.victims.is_empty();
            self.run.check(NO_RESET, harmless, || format!("{reset:?} hit {hit:?}"));
        }
        self.resets_seen = resets.len();
    }

    fn check_containers(&mut self) {
        let (run, now) = (self.run, self.run.stage.containers());
        let taken =
            Vec::from_iter(now.iter().flat_map(|container| container.chips.iter().copied()));
        let distinct = Chips::from_iter(taken.iter().copied());
        run.check(ONE_OWNER, taken.len() == distinct.len(), || format!("{now:?}"));
        now.iter().for_each(|container| self.note_start(container));
        for job in self.jobs.all.values().filter(|job| !job.may_end) {
            let Some(first) = &job.container else { continue };
            // The API server may be away. Once it is back, the pod must show its eviction.
            let may_be_evicted = self.why_evictable(first, job.created).is_some();
            run.check(RUNS_ON, now.contains(first) || may_be_evicted, || {
                format!("{first:?} is not in {now:?}")
            });
        }
        if now != self.containers {
            self.show_the_driver(&now);
        }
        self.containers = now;
    }

    fn note_start(&mut self, container: &Container) {
        let (run, job) = (self.run, self.jobs.all.get_mut(&container.pod).unwrap());
        if job.container.is_some() {
            return;
        }
        job.container = Some(container.clone());
        run.count("pods run");
        run.say(&format!("{} runs on {:?}", container.pod, container.chips));
        let as_asked = match run.stage.volcano {
            true => container.chips == job.asked,
            false => container.chips.len() == job.asked.len(),
        };
        run.check(AS_ASKED, as_asked, || format!("{container:?} asked for {:?}", job.asked));
        let holds = run.deeds().holds.clone();
        for (chip, hold) in holds.iter().filter(|(_, hold)| hold.since < job.created) {
            run.check(HOLD_AT_ADMISSION, !container.chips.contains(chip), || {
                format!("{container:?} came after the {} of chip {chip}", hold.kind)
            });
        }
    }

    /// Only some jobs have opened their chips, so the agent must spare the others for their pods' sake.
    fn show_the_driver(&self, containers: &[Container]) {
        let working = || {
            containers.iter().filter(|container| container.pod.ends_with(['1', '3', '5', '7', '9']))
        };
        let update = self.run.stage.machine.update(|state| {
            for (number, chip) in &mut state.chips {
                let users = working().filter(|container| container.chips.contains(number));
                chip.processes = users
                    .map(|container| Process { pid: container.pid, memory_mb: 1024, busy: true })
                    .collect();
            }
        });
        update.unwrap();
    }

    fn check_holds_on_the_node(&mut self) {
        let (run, deeds) = (self.run, self.run.deeds().clone());
        // Under Volcano an id may stand for another chip.
        if let Some(Checkpoint { written, healthy, allocated }) =
            run.stage.kubelets_checkpoint().filter(|_| !run.stage.volcano)
        {
            self.last_allocated.extend(allocated.iter().map(|chip| (*chip, SystemTime::now())));
            for (chip, hold) in held_by(&deeds, written) {
                // A cordoned chip stays healthy for its pod, and a paused agent cannot end that.
                // The check of a calm node covers these chips.
                let last_allocated = self.last_allocated.get(chip);
                let had_pod = last_allocated.is_some_and(|at| *at + POD_END_LAG >= hold.since);
                if had_pod && hold.kind != "separation" {
                    continue;
                }
                run.check(HOLD_AT_KUBELET, !healthy.contains(chip), || {
                    format!("chip {chip} has a {}, and {healthy:?} are healthy", hold.kind)
                });
            }
        }
        if deeds.holds.is_empty() || self.status_read.elapsed() < STATUS_PACE {
            return;
        }
        self.status_read = Instant::now();
        let Some(status) = run.stage.status() else { return };
        for (chip, hold) in &deeds.holds {
            run.check(HOLD_IN_STATUS, has_reason(&status, *chip, hold.kind), || {
                format!("no {} in {}", hold.kind, status["chips"][*chip as usize])
            });
        }
    }

    fn check_report(&self, report: &Report) {
        let (run, deeds) = (self.run, self.run.deeds().clone());
        let condemned = report.condemned();
        run.check(NO_EVICTION, condemned.is_subset(&deeds.faulted), || {
            format!("{condemned:?} are, and only {:?} had one", deeds.faulted)
        });
        let out = &report.list("-Unhealthy") | &report.list("-Recovering");
        for (chip, hold) in held_by(&deeds, report.written) {
            let listed = if hold.kind == "separation" { &report.separated } else { &out };
            run.check(
                HOLD_IN_REPORT,
                listed.contains(chip) && !report.list("").contains(chip),
                || format!("chip {chip} has a {}, and {listed:?} are listed", hold.kind),
            );
        }
    }

    /// What would justify an eviction of this container's pod at `time`, or later.
    fn why_evictable(&self, container: &Container, time: SystemTime) -> Option<&'static str> {
        let deeds = self.run.deeds().clone();
        if container.pod == RESIDENT {
            return None;
        }
        if !container.chips.is_disjoint(&deeds.injured) {
            return Some("from a faulty chip");
        }
        let resident = self.jobs.resident_chip();
        let mut needs = deeds.needed_reset.iter();
        let emptied = needs.any(|(chip, cleared)| {
            let group = reset_group(*chip);
            cleared.is_none_or(|cleared| time <= cleared + EVICTION_LAG)
                && !group.contains(&resident)
                && !group.is_disjoint(&container.chips)
        });
        emptied.then_some("for a reset")
    }

    /// Judges each pod that is being deleted, and then lets it go.
    fn check_evictions(&mut self, cluster: &Cluster) {
        let run = self.run;
        for (name, pod) in cluster.pods.iter().filter(|(_, pod)| is_deleted(pod)) {
            let eviction = condition(pod, "DisruptionTarget")
                .filter(|condition| condition["reason"] == "EvictionByEvictionAPI");
            if let Some(eviction) = eviction.filter(|_| !self.jobs.all[name].evicted) {
                let time = eviction["lastTransitionTime"].as_str().unwrap();
                let time = humantime::parse_rfc3339(time).unwrap();
                // A pod can be evicted before its container has been seen.
                let container = self.jobs.all[name].container.clone().unwrap_or(Container {
                    pod: name.clone(),
                    pid: 0,
                    id: String::new(),
                    chips: numbers(&pod["metadata"]["annotations"]["huawei.com/AscendReal"]),
                });
                let why = self.why_evictable(&container, time);
                run.check(JUST_EVICTION, why.is_some(), || format!("{container:?} is {pod}"));
                run.count(&format!("pods evicted {}", why.unwrap()));
                run.say(&format!("{name} is evicted {}", why.unwrap()));
                let job = self.jobs.all.get_mut(name).unwrap();
                (job.evicted, job.may_end) = (true, true);
            }
            if pod["metadata"]["finalizers"].is_array() {
                let patch = r#"{"metadata": {"finalizers": null}}"#;
                run.stage.request("PATCH", &format!("{PODS}/{name}"), patch);
            }
        }
    }

    fn check_pods(&self, cluster: &Cluster) {
        for (name, job) in &self.jobs.all {
            if job.may_end || job.container.is_none() {
                continue;
            }
            let pod = cluster.pods.get(name);
            let unharmed = pod.is_some_and(|pod| {
                let restarts = pod["status"]["containerStatuses"][0]["restartCount"].as_u64();
                !has_ended(pod) && !is_deleted(pod) && restarts.unwrap_or(0) == 0
            });
            self.run.check(POD_STAYS, unharmed, || format!("{name} is {pod:?}"));
        }
    }
}
