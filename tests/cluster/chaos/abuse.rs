//! Each kind of abuse. It runs on a thread of its own. What it leaves, the next calm undoes.

use std::fs::{self, File};
use std::io::Write;
use std::thread::{self, sleep};
use std::time::{Duration, Instant, SystemTime};

use fastrand::Rng;
use npu_hal::{Assertion, Severity};
use npu_hal_mock::{Effect, Trouble};
use serde_json::{Value, json};

use super::stage::{CHIPS, STATE_DIR, SYSTEM, has_reason};
use super::{Chips, Hold, Run, TICK};
use crate::lab::eventually;

const HARMLESS: u32 = 0x80E0_0209;
/// Harmless only by our policy, so work would have to leave if that were lost.
pub const PARDONED: u32 = 0x4C4B_A00C;
const WITHHOLDS: u32 = 0x8118_043C;
const EVICTS: u32 = 0x80E1_8402;
pub const NEEDS_RESET: u32 = 0x80E1_8000;
const TWO_STRIKES: u32 = 0x80E0_1801;
const RESET_GROUP: u32 = 4;

#[derive(Clone, Copy, Debug)]
enum Kind {
    SickNeighbour { chip: u32 },
    FaultStorm { sick: u32 },
    Repair { chip: u32 },
    Separation { chip: u32 },
    Cordon { chip: u32 },
    HungChip { chip: u32 },
    HungDriver,
    CrashingDriver,
    KillAgent,
    KillProbe,
    KubeletRestart,
    ApiOutage,
    ApiStall,
    FullDisk { separating: u32 },
    BadPolicy,
}

pub struct Abuse {
    kind: Kind,
    after: Duration,
    length: Duration,
    random: Rng,
}

fn code_list(codes: &[u32]) -> Vec<String> {
    codes.iter().map(|code| format!("{code:08X}")).collect()
}

/// The data of the vendor's policy ConfigMap.
pub fn policy() -> Value {
    let levels = json!({
        "NotHandleFaultCodes": code_list(&[HARMLESS, PARDONED]),
        "PreSeparateNPUCodes": code_list(&[WITHHOLDS]),
        "SeparateNPUCodes": code_list(&[EVICTS]),
        "RestartNPUCodes": code_list(&[NEEDS_RESET, TWO_STRIKES]),
    });
    json!({"faultCode.json": levels.to_string(), "faultCustomization.json": null})
}

/// Any part of it that was taken would end jobs, or lift separations.
fn bad_policy(random: &mut Rng) -> Value {
    let levels = [
        format!(r#"{{"SeparateNPUCodes": ["{HARMLESS:08X}", "no code"]}}"#),
        format!(r#"{{"SeparateNPUCodes": ["{HARMLESS:08X}"], "RestartNPU"#),
        "[".repeat(10_000),
    ];
    let rules = [r#"{"FaultFrequency": ["#, r#"{"FaultFrequency": "none"}"#, "\u{0}"];
    json!({"faultCode.json": random.choice(levels), "faultCustomization.json": random.choice(rules)})
}

pub fn reset_group(chip: u32) -> Chips {
    (0..CHIPS).filter(|other| other / RESET_GROUP == chip / RESET_GROUP).collect()
}

/// One round. The resident job's chip never has a grave fault. A neighbour needs a reset throughout.
pub fn plan(random: &mut Rng, resident: u32) -> Vec<Abuse> {
    let mut others = Vec::from_iter((0..CHIPS).filter(|chip| *chip != resident));
    random.shuffle(&mut others);
    let mut take = |wanted: &dyn Fn(&u32) -> bool| {
        let at = others.iter().position(wanted).unwrap();
        others.remove(at)
    };
    let near = reset_group(resident);
    let neighbour = take(&|chip| near.contains(chip));
    let mut kinds = [
        Kind::FaultStorm { sick: neighbour },
        Kind::Repair { chip: take(&|chip| !near.contains(chip)) },
        Kind::Separation { chip: take(&|_| true) },
        Kind::FullDisk { separating: take(&|_| true) },
        Kind::Cordon { chip: random.choice([resident, take(&|_| true)]).unwrap() },
        Kind::HungChip { chip: random.u32(..CHIPS) },
        Kind::HungDriver,
        Kind::CrashingDriver,
        Kind::KillAgent,
        Kind::KillProbe,
        Kind::KubeletRestart,
        Kind::ApiOutage,
        Kind::ApiStall,
        Kind::BadPolicy,
    ];
    random.shuffle(&mut kinds);
    let mut after = Duration::ZERO;
    let schedule = |kind| {
        after += Duration::from_millis(random.u64(500..5000));
        let length = Duration::from_millis(random.u64(2000..7000));
        Abuse { kind, after, length, random: random.fork() }
    };
    [Kind::SickNeighbour { chip: neighbour }].into_iter().chain(kinds).map(schedule).collect()
}

impl Abuse {
    pub fn commit(self, run: &Run) {
        let Self { kind, after, length, mut random } = self;
        let (stage, described) = (&run.stage, format!("{kind:?}"));
        let (name, detail) = described.split_once(' ').unwrap_or((&described, ""));
        sleep(after);
        run.step(name, detail);
        match kind {
            Kind::SickNeighbour { chip } => raise(run, chip, NEEDS_RESET, true),
            Kind::FaultStorm { sick } => storm(run, sick, length * 2, &mut random),
            Kind::Repair { chip } => repair(run, chip),
            Kind::Separation { chip } => separate(run, chip),
            Kind::Cordon { chip } => {
                eventually("a cordon", || stage.agent(&format!("cordon {chip}")).ok());
                hold(run, chip, "cordon");
            }
            Kind::HungChip { chip } => hang(run, Some(chip), length),
            Kind::HungDriver => hang(run, None, length),
            Kind::CrashingDriver => {
                stage.machine.update(|state| state.crash.always = true).unwrap();
                sleep(length / 2);
                stage.machine.update(|state| state.crash.always = false).unwrap();
            }
            Kind::KillAgent => drop(kill(run, "run")),
            Kind::KillProbe => drop(kill(run, "probe")),
            Kind::KubeletRestart => restart_kubelet(run, length / 4),
            Kind::ApiOutage => {
                let _alone = stage.api_server.lock().unwrap();
                stage.node.control("stop-apiserver", &[]);
                sleep(length / 4);
                // Now kubelet lists no pods, for long enough that a trusting agent would reset.
                restart_kubelet(run, Duration::ZERO);
                sleep(Duration::from_secs(6));
                stage.node.control("start-apiserver", &[]);
            }
            Kind::ApiStall => {
                let _alone = stage.api_server.lock().unwrap();
                stage.node.sh("kill -STOP $(</run/lab/kube-apiserver.pid)");
                sleep(length);
                stage.node.sh("kill -CONT $(</run/lab/kube-apiserver.pid)");
            }
            Kind::FullDisk { separating } => with_full_disk(run, || {
                separate(run, separating);
                let killed = kill(run, "run");
                eventually("the next agent", || {
                    stage.pid_of("run").filter(|pid| *pid != killed).and_then(|_| stage.status())
                });
            }),
            Kind::BadPolicy => {
                set_policy(run, bad_policy(&mut random));
                eventually("the policy's refusal", || {
                    stage
                        .status()
                        .filter(|status| status["problems"].to_string().contains("is refused"))
                });
                raise_everywhere(run, length * 2);
                set_policy(run, policy());
            }
        }
        run.say(&format!("{name} is over"));
    }
}

fn hold(run: &Run, chip: u32, kind: &'static str) {
    run.deeds().holds.insert(chip, Hold { kind, since: SystemTime::now() });
}

pub fn raise(run: &Run, chip: u32, code: u32, event: bool) {
    if [EVICTS, NEEDS_RESET, TWO_STRIKES].contains(&code) {
        run.deeds().faulted.insert(chip);
        run.deeds().injured.insert(chip);
    }
    if [NEEDS_RESET, TWO_STRIKES].contains(&code) {
        run.deeds().needed_reset.insert(chip, None);
    }
    run.count("faults raised");
    run.stage.machine.raise(chip, code, Severity::Major, event).unwrap();
}

/// A reset or another abuse may have cleared it already.
pub fn clear(run: &Run, chip: u32, code: u32, event: bool) {
    let _ = run.stage.machine.clear(chip, Some(code), event);
    if [NEEDS_RESET, TWO_STRIKES].contains(&code) {
        run.deeds().needed_reset.insert(chip, Some(SystemTime::now()));
    }
}

fn storm(run: &Run, sick: u32, length: Duration, random: &mut Rng) {
    let (end, mild) = (Instant::now() + length, [HARMLESS, PARDONED, HARMLESS, WITHHOLDS]);
    while Instant::now() < end {
        let chip = random.u32(..CHIPS);
        let code = if chip == sick { EVICTS } else { random.choice(mild).unwrap() };
        let event = random.u8(..4) > 0;
        match random.u8(..3) {
            0 => raise(run, chip, code, event),
            _ => clear(run, chip, code, event),
        }
        for _ in 0..10 {
            run.count("one-off events sent");
            let chip = random.u32(..CHIPS);
            run.stage.machine.emit(chip, HARMLESS, Severity::Minor, Assertion::OneOff).unwrap();
        }
        sleep(Duration::from_millis(50));
    }
    for chip in 0..CHIPS {
        mild.iter().chain(&[EVICTS]).for_each(|code| clear(run, chip, *code, random.bool()));
    }
}

/// Faults that only the good policy makes harmless.
fn raise_everywhere(run: &Run, length: Duration) {
    let all = || (0..CHIPS).flat_map(|chip| [(chip, HARMLESS), (chip, PARDONED)]);
    all().for_each(|(chip, code)| raise(run, chip, code, true));
    sleep(length);
    all().for_each(|(chip, code)| clear(run, chip, code, true));
}

/// Gives a reset its chance. Other abuses may rightly keep it from happening, and new pods race it.
fn repair(run: &Run, chip: u32) {
    let is_sick =
        || run.stage.machine.state().unwrap().chips[&chip].faults.contains_key(&NEEDS_RESET);
    raise(run, chip, NEEDS_RESET, true);
    run.deeds().draining = reset_group(chip);
    let end = Instant::now() + Duration::from_secs(15);
    while is_sick() && Instant::now() < end {
        if run.stage.status().is_some_and(|status| has_reason(&status, chip, "resetting")) {
            run.deeds().draining.clear();
        }
        sleep(TICK * 4);
    }
    run.deeds().draining.clear();
    clear(run, chip, NEEDS_RESET, true);
}

/// Strikes until the agent has counted two, since it cannot see those made while it is blind.
fn separate(run: &Run, chip: u32) {
    eventually("a separation", || {
        raise(run, chip, TWO_STRIKES, true);
        sleep(TICK * 2);
        clear(run, chip, TWO_STRIKES, true);
        sleep(TICK * 2);
        run.stage.status().filter(|status| has_reason(status, chip, "separation"))
    });
    hold(run, chip, "separation");
}

fn restart_kubelet(run: &Run, pause: Duration) {
    let _alone = run.stage.kubelet.lock().unwrap();
    run.stage.node.control("stop-kubelet", &[]);
    sleep(pause);
    run.stage.node.control("start-kubelet", &[]);
}

fn hang(run: &Run, chip: Option<u32>, length: Duration) {
    let machine = &run.stage.machine;
    machine.trouble(Trouble { chip, call: None, effect: Effect::Hang }).unwrap();
    sleep(length);
    machine.update(|state| state.troubles.retain(|trouble| trouble.chip != chip)).unwrap();
}

/// Kills `npu-agent VERB` on the node, and returns its PID there.
fn kill(run: &Run, verb: &str) -> i32 {
    eventually(&format!("`{verb}` to kill"), || {
        let pid = run.stage.pid_of(verb)?;
        run.stage.node.try_sh(&format!("kill -KILL {pid}")).ok().map(|_| pid)
    })
}

/// Like a runaway log, the filler takes at once any room that is freed.
fn with_full_disk(run: &Run, meanwhile: impl FnOnce() + Send) {
    let path = run.stage.root.join(STATE_DIR).join("filler");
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
            sleep(Duration::from_millis(5));
        }
    });
    fs::remove_file(path).unwrap();
}

fn set_policy(run: &Run, data: Value) {
    let (path, patch) =
        (format!("{SYSTEM}/configmaps/mindx-dl-fault-config"), json!({"data": data}));
    eventually("a change of policy", || run.stage.request("PATCH", &path, &patch.to_string()));
}
