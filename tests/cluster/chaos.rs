//! Seeded abuse of a real node, in rounds. In each, every kind of abuse happens once, overlapping,
//! while pods come and go. Then all is mended, and every view of the node must agree. The agent may
//! evict pods, empty a reset group, reset it and test its chips.
//!
//! `CHAOS_SEED` fixes the order, lengths and chips, but not how they fall against the cluster's own
//! timing. An odd seed runs under Volcano. `CHAOS_FOR`, such as `30m`, repeats rounds for that long.

mod abuse;
mod calm;
mod invariants;
mod jobs;
mod recovery;
mod stage;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, sleep};
use std::time::{Duration, Instant, SystemTime};

use fastrand::Rng;
use invariants::Witness;
use stage::Stage;

const DEFAULT_SEED: u64 = 1;
const TICK: Duration = Duration::from_millis(250);

type Chips = BTreeSet<u32>;

/// What we have done to the node, by which the agent is judged.
#[derive(Clone, Default)]
struct Deeds {
    holds: BTreeMap<u32, Hold>,
    /// Chips whose driver has given a reason for work to leave, since the last calm.
    faulted: Chips,
    /// Chips on which we have raised a fault that makes work leave, since the last calm. Unlike
    /// `faulted`, it lacks the healthy chips that a reset has hit.
    injured: Chips,
    /// Chips that have had a fault which a reset clears, each with when we cleared it.
    needed_reset: BTreeMap<u32, Option<SystemTime>>,
    /// Chips that are being cleared of pods, as for a repair.
    draining: Chips,
}

/// A separation or cordon that the agent has shown or confirmed.
#[derive(Clone, Copy)]
struct Hold {
    kind: &'static str,
    since: SystemTime,
}

struct Run {
    stage: Stage,
    began: Instant,
    deeds: Mutex<Deeds>,
    counts: Mutex<BTreeMap<String, u64>>,
}

impl Run {
    fn deeds(&self) -> MutexGuard<'_, Deeds> {
        self.deeds.lock().unwrap()
    }

    fn count(&self, what: &str) {
        *self.counts.lock().unwrap().entry(what.to_owned()).or_default() += 1;
    }

    fn say(&self, what: &str) {
        println!("{:7.1} s  {what}", self.began.elapsed().as_secs_f64());
    }

    fn step(&self, kind: &str, detail: &str) {
        self.count(&format!("step: {kind}"));
        self.say(&format!("{kind} {detail}"));
    }

    /// The log is printed now, since the abuses under way go on after a panic.
    fn check(&self, invariant: &str, holds: bool, evidence: impl FnOnce() -> String) {
        self.count(&format!("check: {invariant}"));
        if !holds {
            self.say("a check has failed");
            let log = self.stage.node.try_sh("tail -n 50 /var/log/pods/*npu-agent*/*/*.log");
            panic!("{}\nnot true that {invariant}: {}", log.unwrap_or_default(), evidence());
        }
    }
}

fn round(run: &Run, witness: &mut Witness, random: &mut Rng) {
    let plan = abuse::plan(random, witness.jobs.resident_chip());
    let mut churn = random.fork();
    thread::scope(|scope| {
        let abuses =
            Vec::from_iter(plan.into_iter().map(|abuse| scope.spawn(|| abuse.commit(run))));
        while !abuses.iter().all(|thread| thread.is_finished()) {
            if let Some(cluster) = witness.look() {
                witness.jobs.churn(&cluster, &mut churn);
            }
            sleep(TICK);
        }
    });
}

#[test]
fn no_abuse_doubles_a_chip_loses_a_separation_or_harms_a_job() {
    let setting = |name| std::env::var(name).ok();
    let seed = setting("CHAOS_SEED").map_or(DEFAULT_SEED, |seed| seed.parse().expect("CHAOS_SEED"));
    let length =
        setting("CHAOS_FOR").map(|length| humantime::parse_duration(&length).expect("CHAOS_FOR"));
    let volcano = seed % 2 == 1;
    println!("CHAOS_SEED={seed}, volcano: {volcano}");

    let (deeds, counts) = Default::default();
    let run = Run { stage: Stage::set(volcano), began: Instant::now(), deeds, counts };
    let (mut witness, mut random) = (Witness::new(&run), Rng::with_seed(seed));
    calm::start_resident(&run, &mut witness);
    loop {
        round(&run, &mut witness, &mut random);
        calm::settle(&run, &mut witness);
        if run.began.elapsed() >= length.unwrap_or_default() {
            break;
        }
    }
    recovery::empty_and_repair_a_group(&run, &mut witness);
    run.say(&format!("CHAOS_SEED={seed} has passed"));
    for (what, count) in run.counts.lock().unwrap().iter() {
        println!("{count:9}  {what}");
    }
}
