//! A core with pods, a kubelet, an API server and the cluster's limits around it.

use super::*;

pub const DELAY: u32 = 10;

pub struct Cluster {
    pub bench: Bench,
    mode: Mode,
    recovery: Recovery,
    /// What the API server has.
    pub pods: BTreeMap<PodName, Pod>,
    /// What the watch shows, which is `pods` unless it lags.
    watched: Pods,
    pub watch_lags: bool,
    /// Kubelet's ids for each pod. It lists what is here, whatever the API server has.
    pub ids: BTreeMap<PodName, Vec<String>>,
    pub claims: Vec<(String, ContainerRef)>,
    pub kubelet_answers: bool,
    pub driver_answers: bool,
    pub allocatable_follows: bool,
    pub permit_refusal: Option<PermitRefusal>,
    /// By UID. Any other request for a pod that exists is accepted.
    pub refusals: BTreeMap<String, EvictionAnswer>,
    pub requests: Vec<EvictionAttempt>,
    /// Their UIDs, in order.
    pub evicted: Vec<String>,
    pub transitions: Vec<Transition>,
    last_sent: u64,
}

pub fn pod_name(name: &str) -> PodName {
    PodName { namespace: "default".into(), name: name.into() }
}

impl Cluster {
    /// Four whole chips, with eviction on.
    pub fn new() -> Self {
        Self::with(Mode::Chips, |_| {})
    }

    pub fn with(mode: Mode, change: impl FnOnce(&mut Recovery)) -> Self {
        let mut recovery = Recovery { evict_pods: EvictPods::On, ..Recovery::default() };
        change(&mut recovery);
        let mut bench = Bench::with(4, |_| {});
        for (truth, number) in bench.chips.iter_mut().zip(0..) {
            truth.device = leases::splittable(number);
        }
        let mut cluster = Self {
            bench,
            mode,
            recovery,
            pods: BTreeMap::new(),
            watched: Pods::new(),
            watch_lags: false,
            ids: BTreeMap::new(),
            claims: Vec::new(),
            kubelet_answers: true,
            driver_answers: true,
            allocatable_follows: true,
            permit_refusal: None,
            refusals: BTreeMap::new(),
            requests: Vec::new(),
            evicted: Vec::new(),
            transitions: Vec::new(),
            last_sent: 0,
        };
        cluster.restart().run(1);
        cluster
    }

    /// The new agent has heard nothing but the driver's list of chips.
    pub fn restart(&mut self) -> &mut Self {
        let Self { bench, mode, recovery, .. } = self;
        let drivers = vec![BackendKind::Ascend];
        let config = CoreConfig { timing: TIMING, mode: *mode, recovery: *recovery, drivers };
        let policy = bench.core.parts.policy.clone();
        bench.core = Core::new(config, policy, bench.on_disk.clone(), bench.now);
        bench.unwritten = None;
        bench.open_driver();
        self.last_sent = 0;
        self
    }

    /// A running pod of a ReplicaSet, with the gate. Its UID is its name until the test changes it.
    pub fn start(&mut self, name: &str, ids: &[&str]) -> &mut Pod {
        let request = ResourceRequest {
            container: "main".into(),
            resource: "chips".into(),
            count: ids.len(),
            listed: true,
        };
        let pod = Pod {
            name: pod_name(name),
            uid: name.into(),
            requests: ids.first().map(|_| request).into_iter().collect(),
            started: true,
            controller: Some("ReplicaSet".into()),
            readiness_gate: Some(GateCondition::Unset),
            ..Pod::default()
        };
        self.ids.insert(pod_name(name), ids.iter().map(|id| (*id).to_owned()).collect());
        self.pods.entry(pod_name(name)).insert_entry(pod).into_mut()
    }

    pub fn fail(&mut self, chip: usize, codes: &[u64]) -> &mut Self {
        self.bench.chips[chip].codes = codes.to_vec();
        self
    }

    pub fn heal(&mut self, chip: usize) -> &mut Self {
        self.fail(chip, &[])
    }

    pub fn pause(&mut self, paused: bool) -> &mut Self {
        self.driver_answers = !paused;
        self.bench.input(Input::Operator(OperatorEdit::Paused(PauseSource::Command, paused)));
        self
    }

    /// Each second the driver is polled, kubelet is asked, and the core's requests are carried out.
    pub fn run(&mut self, seconds: u32) -> &mut Self {
        for _ in 0..seconds {
            self.bench.now.at = self.bench.now.at + SECOND;
            self.poll();
            self.list();
            while self.carry_out() {}
            self.bench.write();
        }
        self
    }

    fn poll(&mut self) {
        for truth in self.bench.chips.clone().into_iter().filter(|_| self.driver_answers) {
            let alarm = (!truth.codes.is_empty()).then_some(Severity::Major);
            let health = if truth.gone { Health::Gone } else { present(alarm, &truth.codes) };
            let id = truth.device.id;
            let sample = processes(Some(&[]), 0);
            self.bench.observe(Observation::Health(id.clone(), Ok(health)));
            self.bench.observe(Observation::Sample(
                id,
                Group::Processes,
                sample,
                Uptime::default(),
            ));
        }
    }

    pub fn watch(&mut self) -> &mut Self {
        if !self.watch_lags {
            let pods = self.pods.iter().map(|(name, pod)| (name.clone(), Arc::new(pod.clone())));
            self.watched = pods.collect();
        }
        self.bench.input(Input::Watched(self.watched.clone()));
        self
    }

    /// The watch's news comes between the question to kubelet and its answer.
    fn list(&mut self) {
        let before = self.watched.clone();
        self.watch();
        if !self.kubelet_answers {
            self.bench.input(Input::Holders(Err("no answer".into())));
            return;
        }
        let mut holders = Vec::new();
        for (pod, ids) in &self.ids {
            holders.extend(ids.iter().map(|id| (KubeletId(id.clone()), leases::holder(&pod.name))));
        }
        self.bench
            .input(Input::Listed(self.ids.keys().cloned().collect()))
            .input(Input::Claimants(self.claims.clone()))
            .input(Input::Holders(Ok(holders)))
            .input(Input::ListedAfter(before));
    }

    pub fn snapshot(&mut self) -> Arc<Snapshot> {
        let output = self.bench.decide();
        self.transitions.extend(output.transitions);
        output.snapshot
    }

    /// Does what the agent's other tasks would, and returns whether that changed anything.
    fn carry_out(&mut self) -> bool {
        let snapshot = self.snapshot();
        for (uid, wanted) in &snapshot.conditions {
            if let Some(pod) = self.pods.get_mut(&wanted.pod).filter(|pod| pod.uid == *uid) {
                let is_false = wanted.fault.is_some();
                pod.readiness_gate =
                    Some(if is_false { GateCondition::False } else { GateCondition::True });
            }
        }
        let withdrawn = snapshot.chips.iter().filter(|chip| !chip.offered());
        let withdrawn = withdrawn.filter(|_| self.allocatable_follows);
        self.bench.input(Input::Withdrawn(withdrawn.map(|chip| chip.device.id.clone()).collect()));
        self.bench.input(Input::Permit(match self.permit_refusal.clone() {
            _ if !snapshot.permit_need.wanted => Permit::Absent,
            Some(refusal) => Permit::Refused(refusal),
            None => Permit::Granted { until: self.bench.now.at + SECOND * 20 },
        }));
        let attempt = snapshot.evictions.attempt.clone();
        if let Some(attempt) = attempt.filter(|attempt| attempt.number > self.last_sent) {
            self.last_sent = attempt.number;
            let answer = self.answer(&attempt);
            self.requests.push(attempt.clone());
            self.bench.input(Input::EvictionAnswered(Box::new(attempt), answer));
        }
        self.snapshot() != snapshot
    }

    fn answer(&mut self, attempt: &EvictionAttempt) -> EvictionAnswer {
        let Eviction { pod: name, uid, .. } = &attempt.eviction;
        if let Some(refusal) = self.refusals.get(uid) {
            return refusal.clone();
        }
        let Some(pod) = self.pods.get_mut(name).filter(|pod| pod.uid == *uid) else {
            return EvictionAnswer::Gone;
        };
        if !attempt.dry_run {
            pod.deleting = true;
            self.evicted.push(uid.clone());
        }
        EvictionAnswer::Accepted
    }

    /// The name of the pod's hold, or else of its state.
    pub fn state(&mut self, uid: &str) -> Option<&'static str> {
        let snapshot = self.snapshot();
        let view = snapshot.evictions.pending.iter().find(|view| view.eviction.uid == uid)?;
        Some(view.state.hold().map_or(view.state.name(), Hold::name))
    }

    /// What the core wants the pod's condition to be, if it has an opinion.
    pub fn ready(&mut self, uid: &str) -> Option<bool> {
        self.snapshot().conditions.get(uid).map(|wanted| wanted.fault.is_none())
    }

    pub fn lease(&mut self, lease: Lease) -> &mut Self {
        let _pending = self.bench.core.lease(lease, self.bench.now.at);
        self
    }
}
