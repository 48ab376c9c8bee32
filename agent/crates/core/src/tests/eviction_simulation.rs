//! Random faults, outages and pods, under which no healthy pod may be evicted.

use super::eviction_bench::{Cluster, pod_name};
use super::*;

const FATAL: [u64; 4] = [SEPARATE, RESTART, TWO_STRIKES, UNKNOWN];
const MILD: [u64; 3] = [HARMLESS, PRE_SEPARATE, LINK_DOWN];
const DELAY: u32 = 3;

struct Simulation {
    cluster: Cluster,
    random: fastrand::Rng,
    /// The chip of every pod that there has been, by UID.
    chip_of: BTreeMap<String, usize>,
    /// Whether each chip was broken when the driver last spoke, and how many seconds ago that was.
    last_poll: ([bool; 4], u32),
    /// Whether each chip has ever been broken.
    has_failed: [bool; 4],
    paused: bool,
}

impl Simulation {
    fn broken(&self) -> [bool; 4] {
        std::array::from_fn(|chip| {
            let truth = &self.cluster.bench.chips[chip];
            truth.gone || truth.codes.iter().any(|code| FATAL.contains(code))
        })
    }

    /// A new pod takes one of three names, and a chip that no other pod has.
    fn replace_pod(&mut self) {
        let name = format!("pod-{}", self.random.u8(0..3));
        let others = self.cluster.pods.values().filter(|pod| pod.name != pod_name(&name));
        let taken: Vec<_> = others.map(|pod| self.chip_of[&pod.uid]).collect();
        let free: Vec<_> = (0..4).filter(|chip| !taken.contains(chip)).collect();
        let chip = self.random.choice(free).unwrap();
        let uid = format!("uid-{}", self.chip_of.len());
        self.chip_of.insert(uid.clone(), chip);
        let pod = self.cluster.start(&name, &[&format!("chip-{chip}")]);
        pod.uid = uid;
        pod.critical = self.random.u8(0..6) == 0;
    }

    fn change(&mut self) {
        let (chip, usually) = (self.random.usize(0..4), self.random.u8(0..4) > 0);
        let cluster = &mut self.cluster;
        match self.random.u8(0..24) {
            0..=2 => _ = cluster.fail(chip, &[self.random.choice(FATAL).unwrap()]),
            3 => _ = cluster.fail(chip, &[self.random.choice(MILD).unwrap()]),
            4..=6 => _ = cluster.heal(chip),
            7 => cluster.bench.chips[chip].gone = !usually,
            8 => cluster.driver_answers = usually && !self.paused,
            9 => cluster.kubelet_answers = usually,
            10 => cluster.watch_lags = !usually,
            11 => cluster.allocatable_follows = usually,
            12 => cluster.permit_refusal = (!usually).then(|| PermitRefusal::Limit("full".into())),
            13 if !usually => _ = cluster.restart(),
            14 => {
                self.paused = !usually;
                cluster.pause(self.paused);
            }
            15 => _ = cluster.bench.act(chip, Action::Cordon { note: None }),
            16..=18 => self.replace_pod(),
            _ => {}
        }
    }

    fn step(&mut self) {
        self.change();
        let broken = self.broken();
        self.last_poll = if self.cluster.driver_answers {
            (broken, 0)
        } else {
            (self.last_poll.0, self.last_poll.1 + 1)
        };
        self.has_failed = std::array::from_fn(|chip| self.has_failed[chip] || broken[chip]);
        let before = self.cluster.evicted.len();
        let cluster = self.cluster.run(1);
        for uid in &cluster.evicted[before..] {
            let (was_broken, age) = self.last_poll;
            assert!(was_broken[self.chip_of[uid]] && age <= 10, "{uid} was on a healthy chip");
            assert!(!self.paused && cluster.kubelet_answers && cluster.permit_refusal.is_none());
            assert!(cluster.pods.values().any(|pod| pod.uid == *uid && !pod.critical));
        }
        for pod in cluster.pods.values() {
            let is_false = pod.readiness_gate == Some(GateCondition::False);
            assert!(!is_false || self.has_failed[self.chip_of[&pod.uid]]);
        }
    }

    /// Once all else works, every pod on a broken chip must go.
    fn settle(&mut self) {
        let broken = self.broken();
        let cluster = self.cluster.pause(false);
        (cluster.kubelet_answers, cluster.allocatable_follows) = (true, true);
        (cluster.watch_lags, cluster.permit_refusal) = (false, None);
        for pod in cluster.run(DELAY + 5).pods.values() {
            assert!(pod.deleting || pod.critical || !broken[self.chip_of[&pod.uid]], "{pod:?}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn no_healthy_pod_is_evicted_and_every_other_is_in_the_end(seed: u64) {
        let mut simulation = Simulation {
            cluster: Cluster::with(Mode::Chips, |set| set.evict_delay = SECOND * DELAY),
            random: fastrand::Rng::with_seed(seed),
            chip_of: BTreeMap::new(),
            last_poll: Default::default(),
            has_failed: Default::default(),
            paused: false,
        };
        for _ in 0..150 {
            simulation.step();
        }
        simulation.settle();
    }
}
