//! A host without Kubernetes: a core, its chips, and a runtime whose client follows the snapshot.

use super::*;

pub const SOCKET: &str = "/run/docker.sock";

/// How a container really is.
#[derive(Clone, Default)]
pub struct Job {
    pub container: HostContainer,
    /// The chips on which it has a process while it runs.
    pub busy_on: Vec<usize>,
    pub runs: u32,
    /// The agent ended its last run.
    pub stopped_by_agent: bool,
    pub stops: u32,
    pub starts: u32,
    pub cannot_stop: bool,
    pub cannot_start: bool,
}

pub struct Host {
    pub bench: Bench,
    pub recovery: Recovery,
    pub jobs: BTreeMap<&'static str, Job>,
    /// A process outside any container, on this chip.
    pub stray: Option<usize>,
    pub runtime_is_down: bool,
    pub has_kubelet: bool,
    pub resets_cure: bool,
    /// The client's next report is lost, since the agent is killed first.
    pub dies_after_orders: bool,
    /// The containers that were started though the agent had not stopped them.
    pub wrongly_started: Vec<&'static str>,
    resets_made: usize,
}

impl Job {
    pub fn begin_run(&mut self) {
        self.runs += 1;
        self.container.run = Some(self.runs.to_string());
        (self.container.running, self.stopped_by_agent) = (true, false);
    }

    pub fn end_run(&mut self, now: Timestamp) {
        if self.container.running {
            (self.container.running, self.container.ended_unix_ms) = (false, Some(now.unix_ms));
        }
    }
}

impl Host {
    /// Four chips, in reset groups of two. Containers are stopped as soon as there is a fault.
    pub fn new(scope: ContainerRecovery) -> Self {
        let evict_delay = Duration::ZERO;
        Self::with(Recovery { container_recovery: scope, evict_delay, ..Recovery::default() })
    }

    pub fn with(recovery: Recovery) -> Self {
        let mut bench = Bench::with(4, |policy| policy.hot_reset = true);
        for Truth { device, .. } in &mut bench.chips {
            let host = format!("/dev/davinci{}", device.physical.0).into();
            device.logical = Some(npu_hal::LogicalId(device.physical.0));
            device.resource = "vendor/chip".to_owned();
            device.access.nodes = vec![npu_hal::DeviceNode { host, container: "/dev/chip".into() }];
            device.access.runtime = Some(npu_hal::RuntimeHook {
                list_variable: "CHIPS".to_owned(),
                number: device.physical.0,
                env: BTreeMap::new(),
            });
        }
        let mut host = Self {
            bench,
            recovery,
            jobs: BTreeMap::new(),
            stray: None,
            runtime_is_down: false,
            has_kubelet: false,
            resets_cure: true,
            dies_after_orders: false,
            wrongly_started: Vec::new(),
            resets_made: 0,
        };
        host.restart().run(2);
        host
    }

    /// Starts a container that has these chips' nodes, and a process on each.
    pub fn add(&mut self, name: &'static str, chips: &[usize]) -> &mut Job {
        let key = ContainerKey { socket: SOCKET.into(), id: name.to_owned(), ..Default::default() };
        let container = HostContainer {
            key,
            name: name.to_owned(),
            stop_grace: SECOND * 10,
            nodes: chips.iter().map(|chip| format!("/dev/davinci{chip}").into()).collect(),
            pids: [100 + self.jobs.len() as u32].into(),
            ..Default::default()
        };
        let mut job = Job { container, busy_on: chips.to_vec(), ..Job::default() };
        job.begin_run();
        self.jobs.entry(name).insert_entry(job).into_mut()
    }

    pub fn job(&mut self, name: &str) -> &mut Job {
        self.jobs.get_mut(name).unwrap()
    }

    /// How often the agent has stopped and started it.
    pub fn handled(&self, name: &str) -> (u32, u32) {
        (self.jobs[name].stops, self.jobs[name].starts)
    }

    pub fn fault(&mut self, chip: usize) -> &mut Self {
        self.bench.chips[chip].codes = vec![RESTART];
        self
    }

    pub fn view(&mut self) -> ContainersView {
        self.bench.decide().snapshot.containers.clone().unwrap_or_default()
    }

    pub fn blocked(&mut self) -> String {
        self.view().blocked.into_values().collect()
    }

    /// As after `kill -9`, with only what reached the disk.
    pub fn restart(&mut self) -> &mut Self {
        let bench = &mut self.bench;
        let state = serde_json::from_str(&serde_json::to_string(&bench.on_disk).unwrap()).unwrap();
        let drivers = vec![BackendKind::Ascend];
        let timing = Timing { reset_idle: SECOND * 10, ..TIMING };
        let config = CoreConfig { timing, mode: Mode::Observed, recovery: self.recovery, drivers };
        bench.core = Core::new(config, bench.core.parts.policy.clone(), state, bench.now);
        bench.unwritten = None;
        bench.decide();
        bench.open_driver();
        self
    }

    pub fn reboot(&mut self) -> &mut Self {
        for job in self.jobs.values_mut() {
            job.end_run(self.bench.now);
        }
        self.bench.chips.iter_mut().for_each(|chip| chip.codes.clear());
        self.bench.on_disk.rebooted(Duration::ZERO);
        self.restart()
    }

    pub fn pass(&mut self, time: Duration) -> &mut Self {
        self.bench.now.at = self.bench.now.at + time;
        self.bench.now.unix_ms += time.as_millis() as u64;
        self
    }

    pub fn run(&mut self, seconds: u32) -> &mut Self {
        for _ in 0..seconds {
            self.pass(SECOND).poll().serve();
        }
        self
    }

    pub fn run_until(&mut self, condition: impl Fn(&mut Self) -> bool) -> &mut Self {
        assert!((0..2000).any(|_| condition(self.run(1))), "it never happened");
        self
    }

    /// Reports the chips, makes any reset that has been ordered, and lets the disk catch up.
    pub fn poll(&mut self) -> &mut Self {
        for (index, chip) in self.bench.chips.iter_mut().enumerate() {
            let jobs =
                self.jobs.values().filter(|it| it.container.running && it.busy_on.contains(&index));
            let pids = jobs.flat_map(|job| job.container.pids.iter().copied());
            chip.pids = Some(pids.chain((self.stray == Some(index)).then_some(7)).collect());
        }
        if let Some(reset) = self.bench.resets.get(self.resets_made).cloned() {
            self.resets_made += 1;
            for chip in self.bench.chips.iter_mut().filter(|it| reset.group.contains(&it.device.id))
            {
                chip.codes.retain(|_| !self.resets_cure);
            }
            self.bench.observe(Observation::Reset(ResetReport::Issued));
        }
        if self.has_kubelet {
            // `Bench::tick` would say that there are no pods.
            for Truth { device, codes, .. } in self.bench.chips.clone() {
                let alarm = (!codes.is_empty()).then_some(Severity::Major);
                self.bench.observe(Observation::Health(device.id, Ok(present(alarm, &codes))));
            }
            self.bench.input(Input::Holders(Err("kubelet.sock exists".to_owned()))).decide();
            self.bench.write();
        } else {
            self.bench.tick();
        }
        self
    }

    /// Does what the runtime's client would.
    pub fn serve(&mut self) -> &mut Self {
        let view = self.view();
        if !view.wants_listing && view.orders.is_none() {
            return self;
        }
        let mut report = ContainerReport::default();
        if let Some(ContainerOrders { number, action, containers }) = view.orders {
            report.batch = Some(number);
            for order in containers {
                report.outcomes.push((order.key.clone(), self.execute(action, &order)));
            }
            if std::mem::take(&mut self.dies_after_orders) {
                return self.restart();
            }
        }
        if self.runtime_is_down {
            report.listing.error = Some("connection refused".to_owned());
        } else {
            report.listing.answered.insert(SOCKET.into());
            report.listing.containers =
                self.jobs.values().map(|job| job.container.clone()).collect();
        }
        self.bench.input(Input::Containers(report)).decide();
        self
    }

    fn execute(&mut self, action: ContainerAction, order: &ContainerOrder) -> OrderOutcome {
        let found = self.jobs.iter_mut().find(|(_, job)| job.container.key == order.key);
        let Some((name, job)) = found else { return OrderOutcome::Skipped };
        let refuses =
            if action == ContainerAction::Stop { job.cannot_stop } else { job.cannot_start };
        if self.runtime_is_down || refuses {
            return OrderOutcome::Failed("it hangs".to_owned());
        }
        match action {
            ContainerAction::Stop if order.may_stop(&job.container) => {
                let mut stored = self.bench.on_disk.containers.tracked.iter();
                assert!(
                    stored.any(|it| it.name == *name),
                    "{name} is stopped before that is stored"
                );
                job.end_run(self.bench.now);
                (job.stops, job.stopped_by_agent) = (job.stops + 1, true);
            }
            ContainerAction::Start if order.may_start(&job.container) => {
                self.wrongly_started.extend((!job.stopped_by_agent).then_some(*name));
                job.starts += 1;
                job.begin_run();
            }
            _ => return OrderOutcome::Skipped,
        }
        OrderOutcome::Done
    }
}
