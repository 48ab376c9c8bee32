//! Injects each kind of failure, on a thread of its own. `settle` undoes what one leaves.

use std::fs::{self, File};
use std::io::Write;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use npu_hal::{Assertion, Severity};
use npu_hal_mock::{Effect, Trouble};
use serde_json::{Value, json};

use super::admin::has_reason;
use super::api::SYSTEM;
use super::checker::Checker;
use super::expected::Restriction;
use super::faults::*;
use super::plan::{Failure, Kind, Restarts};
use super::run::Run;
use super::testbed::{CHIPS, STATE_DIR, reset_group};
use super::{TICK, acceptance, cards, late_chips, pauses};

/// Checks the invariants, and starts and deletes pods, until the last failure is over.
pub fn inject_all(run: &Run, checker: &mut Checker, plan: Vec<Failure>, random: &mut Rng) {
    let mut churn = random.fork();
    thread::scope(|scope| {
        let threads =
            Vec::from_iter(plan.into_iter().map(|failure| scope.spawn(|| inject(run, failure))));
        while !threads.iter().all(|thread| thread.is_finished()) {
            if let Some(cluster) = checker.look() {
                checker.jobs.churn(&cluster, &mut churn);
            }
            sleep(TICK);
        }
    });
}

fn inject(run: &Run, failure: Failure) {
    let Failure { kind, after, length, mut random } = failure;
    let (bed, described) = (&run.bed, format!("{kind:?}"));
    let (name, detail) = described.split_once(' ').unwrap_or((&described, ""));
    sleep(after);
    run.step(name, detail);
    match kind {
        Kind::FaultyNeighbour { chip } => raise(run, chip, NEEDS_RESET, true),
        Kind::FaultStorm { faulty } => storm(run, faulty, length * 2, &mut random),
        Kind::Repair { chip } => repair(run, chip),
        Kind::Separation { chip } => separate(run, chip),
        Kind::Cordon { chip } => {
            run.command(&format!("cordon {chip}"));
            run.expected().restrict(chip, Restriction::Cordon);
        }
        Kind::FailingTest { chip } => acceptance::break_chip(run, chip),
        Kind::LateChip { chip, restarts } => late_chips::start_without(run, chip, restarts, length),
        Kind::Pause { by } => {
            pauses::pause(run, by);
            sleep(length);
            pauses::resume(run, by);
        }
        Kind::Boot { paused_by, late } => cards::boot(run, paused_by, late, length),
        Kind::HungChip { chip } => hang(run, Some(chip), length),
        Kind::HungDriver => hang(run, None, length),
        Kind::CrashingDriver => {
            bed.machine.update(|state| state.crash.always = true).unwrap();
            sleep(length / 2);
            bed.machine.update(|state| state.crash.always = false).unwrap();
        }
        Kind::KillAgent => kill(run, "run"),
        Kind::KillProbe => kill(run, "probe"),
        Kind::KubeletRestart => restart_kubelet(run, length / 4),
        Kind::ApiOutage => {
            let _alone = bed.api_server.lock().unwrap();
            bed.node.control("stop-apiserver", &[]);
            sleep(length / 4);
            // Now kubelet lists no pods, for long enough that a trusting agent would reset.
            restart_kubelet(run, Duration::ZERO);
            sleep(Duration::from_secs(6));
            bed.node.control("start-apiserver", &[]);
        }
        Kind::ApiStall => {
            let _alone = bed.api_server.lock().unwrap();
            bed.node.sh("kill -STOP $(</run/lab/kube-apiserver.pid)");
            sleep(length);
            bed.node.sh("kill -CONT $(</run/lab/kube-apiserver.pid)");
        }
        Kind::FullDisk { separating, restarts } => with_full_disk(run, || {
            separate(run, separating);
            match restarts {
                Restarts::Allowed => restart_agent(run),
                Restarts::Never => sleep(length),
            }
        }),
        Kind::BadPolicy => {
            set_policy(run, bad_policy(&mut random));
            run.wait_for("the policy's refusal", || {
                bed.status().filter(|status| status["problems"].to_string().contains("is refused"))
            });
            raise_everywhere(run, length * 2);
            set_policy(run, policy());
        }
    }
    run.say(&format!("{name} is over"));
}

fn storm(run: &Run, faulty: u32, length: Duration, random: &mut Rng) {
    let (end, mild) =
        (Instant::now() + length, [HARMLESS, HARMLESS_BY_POLICY, HARMLESS, WITHHOLDS]);
    while Instant::now() < end {
        let chip = random.u32(..CHIPS);
        let code = if chip == faulty { MAKES_FAULTY } else { random.choice(mild).unwrap() };
        let event = random.u8(..4) > 0;
        match random.u8(..3) {
            0 => raise(run, chip, code, event),
            _ => clear(run, chip, code, event),
        }
        for _ in 0..10 {
            run.count("one-off events sent");
            let chip = random.u32(..CHIPS);
            run.bed.machine.emit(chip, HARMLESS, Severity::Minor, Assertion::OneOff).unwrap();
        }
        sleep(Duration::from_millis(50));
    }
    for chip in 0..CHIPS {
        mild.iter().chain(&[MAKES_FAULTY]).for_each(|code| clear(run, chip, *code, random.bool()));
    }
}

/// Faults that only the good policy makes harmless.
fn raise_everywhere(run: &Run, length: Duration) {
    let all = || (0..CHIPS).flat_map(|chip| [(chip, HARMLESS), (chip, HARMLESS_BY_POLICY)]);
    all().for_each(|(chip, code)| raise(run, chip, code, true));
    sleep(length);
    all().for_each(|(chip, code)| clear(run, chip, code, true));
}

/// Gives a reset its chance. Other failures may rightly keep it from happening, and new pods race it.
fn repair(run: &Run, chip: u32) {
    let needs_reset =
        || run.bed.machine.state().unwrap().chips[&chip].faults.contains_key(&NEEDS_RESET);
    raise(run, chip, NEEDS_RESET, true);
    run.expected().draining = reset_group(chip);
    let end = Instant::now() + Duration::from_secs(15);
    while needs_reset() && Instant::now() < end {
        if run.bed.status().is_some_and(|status| has_reason(&status, chip, "resetting")) {
            run.expected().draining.clear();
        }
        sleep(TICK * 4);
    }
    run.expected().draining.clear();
    clear(run, chip, NEEDS_RESET, true);
}

/// Repeats a fault until the agent has counted two. It misses those raised while it cannot reach
/// the driver.
fn separate(run: &Run, chip: u32) {
    run.wait_for("a separation", || {
        raise(run, chip, SEPARATES_IF_REPEATED, true);
        sleep(TICK * 2);
        clear(run, chip, SEPARATES_IF_REPEATED, true);
        sleep(TICK * 2);
        run.bed.status().filter(|status| has_reason(status, chip, "separation"))
    });
    run.expected().restrict(chip, Restriction::Separation);
}

fn restart_kubelet(run: &Run, pause: Duration) {
    let _alone = run.bed.kubelet.lock().unwrap();
    run.bed.node.control("stop-kubelet", &[]);
    sleep(pause);
    run.bed.node.control("start-kubelet", &[]);
}

fn hang(run: &Run, chip: Option<u32>, length: Duration) {
    let machine = &run.bed.machine;
    machine.trouble(Trouble { chip, call: None, effect: Effect::Hang }).unwrap();
    sleep(length);
    machine.update(|state| state.troubles.retain(|trouble| trouble.chip != chip)).unwrap();
}

/// Kills `npu-agent VERB` on the node, once there is such a process.
pub fn kill(run: &Run, verb: &str) {
    run.wait_for(&format!("`{verb}` to kill"), || {
        let pid = run.bed.pid_of(verb)?;
        run.bed.node.try_sh(&format!("kill -KILL {pid}")).ok()
    });
}

fn restart_agent(run: &Run) {
    let old = run.bed.pid_of("run");
    kill(run, "run");
    run.wait_for("the next agent", || {
        run.bed.pid_of("run").filter(|pid| Some(*pid) != old).and_then(|_| run.bed.status())
    });
}

/// Like a runaway log, the filler takes at once any room that is freed.
fn with_full_disk(run: &Run, meanwhile: impl FnOnce() + Send) {
    let path = run.bed.root.join(STATE_DIR).join("filler");
    let mut filler = File::create(&path).unwrap();
    let mut fill = || {
        let error = (0..1000).find_map(|_| filler.write_all(&[0; 4096]).err());
        assert_eq!(error.map(|error| error.kind()), Some(std::io::ErrorKind::StorageFull));
    };
    fill();
    thread::scope(|scope| {
        let work = scope.spawn(meanwhile);
        while !work.is_finished() {
            fill();
            sleep(Duration::from_millis(10));
        }
    });
    fs::remove_file(path).unwrap();
}

fn set_policy(run: &Run, data: Value) {
    let (path, patch) =
        (format!("{SYSTEM}/configmaps/mindx-dl-fault-config"), json!({"data": data}));
    run.wait_for("a change of policy", || run.bed.request("PATCH", &path, &patch.to_string()));
}
