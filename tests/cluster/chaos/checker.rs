//! What must be true at every moment, judged by the kernel, kubelet, the driver and the API server.

use std::time::{Duration, Instant, SystemTime};

use npu_hal_mock::Process;

use super::api::{PODS, Report, items};
use super::jobs::{Cluster, Jobs, has_ended, is_deleted};
use super::processes::Container;
use super::restrictions::{self, KubeletCheck};
use super::run::Run;
use super::{Chips, evictions};

const ONE_OWNER: &str = "no chip is in two containers";
const AS_ASKED: &str = "a container has the chips that it asked for";
const RUNS_ON: &str = "a job's container runs on";
const POD_STAYS: &str = "a job's pod is not failed or deleted";
const NO_RESET: &str = "no reset hits a job";
const NO_TEST: &str = "no acceptance test starts on a job's chip";
const NO_FALSE_FAULT: &str = "only a chip with a grave fault is called faulty";

const STATUS_PACE: Duration = Duration::from_secs(1);

pub struct Checker<'a> {
    run: &'a Run,
    pub jobs: Jobs<'a>,
    /// At the last look.
    pub containers: Vec<Container>,
    kubelet: KubeletCheck,
    status_read: Instant,
}

impl<'a> Checker<'a> {
    pub fn new(run: &'a Run) -> Self {
        let (containers, kubelet) = Default::default();
        Self { run, jobs: Jobs::new(run), containers, kubelet, status_read: Instant::now() }
    }

    /// Checks all that can be seen now. Returns the cluster, if its API server answers.
    pub fn look(&mut self) -> Option<Cluster> {
        let bed = &self.run.bed;
        let report = bed.report();
        // After the report, so that a reset which it tells of is known.
        self.check_resets();
        self.check_containers();
        self.check_tests();
        self.check_restrictions_on_the_node();
        let report = report?;
        self.check_report(&report);
        let list = bed.get(PODS)?;
        let named = items(&list["items"])
            .iter()
            .map(|pod| (pod["metadata"]["name"].as_str().unwrap().to_owned(), pod.clone()));
        let cluster = Cluster { report, pods: named.collect() };
        evictions::check(self.run, &mut self.jobs, &cluster);
        self.check_pods(&cluster);
        Some(cluster)
    }

    fn check_resets(&mut self) {
        let machine = &self.run.bed.machine;
        if machine.state().unwrap().resets.is_empty() {
            return;
        }
        // They are taken out of the mock's state, which the agent's probe reads, so it does not grow.
        for reset in machine.update(|state| std::mem::take(&mut state.resets)).unwrap() {
            self.run.say(&format!("the agent has reset {:?}", reset.chips));
            self.run.count("resets made");
            // A chip that boots is reported as lost.
            self.run.expected().may_be_faulty.extend(&reset.chips);
            let mut hit = self.run.bed.containers();
            hit.retain(|container| {
                self.containers.contains(container)
                    && reset.chips.iter().any(|chip| container.chips.contains(chip))
            });
            let harmless = hit.is_empty() && reset.victims.is_empty();
            self.run.check(NO_RESET, harmless, || format!("{reset:?} hit {hit:?}"));
        }
    }

    fn check_containers(&mut self) {
        let (run, now) = (self.run, self.run.bed.containers());
        let taken =
            Vec::from_iter(now.iter().flat_map(|container| container.chips.iter().copied()));
        let distinct = Chips::from_iter(taken.iter().copied());
        run.check(ONE_OWNER, taken.len() == distinct.len(), || format!("{now:?}"));
        now.iter().for_each(|container| self.note_start(container));
        for job in self.jobs.all.values().filter(|job| !job.may_end) {
            let Some(first) = &job.container else { continue };
            // The API server may be away. Once it is back, the pod must show its eviction.
            let may_be_evicted =
                evictions::justification(run, &self.jobs, first, job.created).is_some();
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
        job.first_seen = Some(SystemTime::now());
        run.count("pods run");
        run.say(&format!("{} runs on {:?}", container.pod, container.chips));
        let as_asked = match run.bed.volcano {
            true => container.chips == job.asked,
            false => container.chips.len() == job.asked.len(),
        };
        run.check(AS_ASKED, as_asked, || format!("{container:?} asked for {:?}", job.asked));
        restrictions::check_new_container(run, container, job.created);
    }

    /// Only some jobs have opened their chips, so the agent must spare the others for their pods' sake.
    fn show_the_driver(&self, containers: &[Container]) {
        let working = || {
            containers.iter().filter(|container| container.pod.ends_with(['1', '3', '5', '7', '9']))
        };
        let update = self.run.bed.machine.update(|state| {
            for (number, chip) in &mut state.chips {
                let users = working().filter(|container| container.chips.contains(number));
                chip.processes = users
                    .map(|container| Process { pid: container.pid, memory_mb: 1024, busy: true })
                    .collect();
            }
        });
        update.unwrap();
    }

    fn check_tests(&self) {
        for container in &self.containers {
            let Some(first_seen) = self.jobs.all[&container.pod].first_seen else { continue };
            for chip in &container.chips {
                let started = self.run.bed.last_test_start(*chip);
                // The container may have ended since the look, and so before the test.
                let hit = started.is_some_and(|started| started > first_seen)
                    && self.run.bed.containers().contains(container);
                self.run.check(NO_TEST, !hit, || format!("chip {chip} of {container:?}"));
            }
        }
    }

    fn check_restrictions_on_the_node(&mut self) {
        restrictions::check_driver_is_closed(self.run);
        // Under Volcano an id may stand for another chip.
        if !self.run.bed.volcano {
            self.kubelet.check(self.run);
        }
        if self.status_read.elapsed() >= STATUS_PACE {
            self.status_read = Instant::now();
            restrictions::check_status(self.run);
        }
    }

    fn check_report(&self, report: &Report) {
        let (faulty, allowed) = (report.faulty(), self.run.expected().may_be_faulty.clone());
        self.run.check(NO_FALSE_FAULT, faulty.is_subset(&allowed), || {
            format!("{faulty:?} are, and only {allowed:?} had one")
        });
        restrictions::check_report(self.run, report);
    }

    /// Restarts are left to `check_containers`, which compares process ids. `restartCount` would
    /// mislead: if kubelet stops between creating a container and starting it, the pod's first
    /// start counts as a restart.
    fn check_pods(&self, cluster: &Cluster) {
        for (name, job) in &self.jobs.all {
            if job.may_end || job.container.is_none() {
                continue;
            }
            let pod = cluster.pods.get(name);
            let unharmed = pod.is_some_and(|pod| !has_ended(pod) && !is_deleted(pod));
            self.run.check(POD_STAYS, unharmed, || format!("{name} is {pod:?}"));
        }
    }
}
