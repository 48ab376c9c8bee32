//! Months of random faults, jobs, restarts, clock steps and policy changes, judged against the
//! simulated truth rather than the core's own reasons.

use super::*;

const CHIPS: usize = 4;
const CODES: [u64; 7] =
    [HARMLESS, PRE_SEPARATE, RESTART, RESTART, TWO_STRIKES, SEPARATE, LINK_DOWN];

#[derive(Default, Debug)]
struct Seen {
    resets: usize,
    separations: usize,
    restarts_in_mid_repair: usize,
}

struct World {
    bench: Bench,
    random: fastrand::Rng,
    cordoned: [bool; CHIPS],
    /// Seen separated with no release time, and not released since.
    banned: [bool; CHIPS],
    /// When an init container got the chip. Kubelet does not list it, and its process comes later.
    init_container: [Option<Moment>; CHIPS],
    booting_until: [Option<Moment>; CHIPS],
}

impl World {
    fn verdicts(&mut self) -> Vec<(bool, bool, bool)> {
        self.bench
            .decide()
            .snapshot
            .chips
            .iter()
            .map(|chip| (chip.offered(), chip.must_leave(), chip.network_healthy()))
            .collect()
    }

    fn disturb(&mut self, seen: &mut Seen) {
        let chip = self.random.usize(..CHIPS);
        let free = self.bench.view(chip).offered()
            && self.bench.chips[chip].pod.is_none()
            && self.init_container[chip].is_none();
        let (random, bench) = (&mut self.random, &mut self.bench);
        let truth = &mut bench.chips[chip];
        match random.u8(..24) {
            0..=2 => {
                let code = CODES[random.usize(..CODES.len())];
                truth.codes = vec![code];
                if random.bool() {
                    bench.event_on(chip, code, Assertion::Raised, Severity::Major);
                }
            }
            3..=5 => (truth.codes, truth.gone) = (Vec::new(), self.booting_until[chip].is_some()),
            6 => truth.gone |= random.u8(..4) == 0,
            7 | 8 if free => {
                match random.bool() {
                    true => truth.pod = Some(format!("pod-{}", random.u8(..3))),
                    false => self.init_container[chip] = Some(bench.now.at),
                }
                bench
                    .input(Input::Allocated(vec![KubeletId::named_after(&device(chip as u32).id)]));
            }
            9 => truth.pids = random.bool().then(|| vec![random.u32(1..4)]),
            10..=14 => {
                (truth.pod, truth.pids, self.init_container[chip]) = (None, Some(Vec::new()), None)
            }
            15 => {
                self.cordoned[chip] = random.u8(..4) == 0;
                bench
                    .act(
                        chip,
                        if self.cordoned[chip] {
                            Action::Cordon { note: None }
                        } else {
                            Action::Uncordon
                        },
                    )
                    .unwrap();
            }
            16 if random.u8(..4) == 0 => drop(bench.act(chip, Action::Reset)),
            16 => self.banned[chip] = bench.act(chip, Action::Release).is_err(),
            17 => {
                bench.change_policy(|policy| {
                    policy.repeat = (random.u8(..5) > 0).then(|| RepeatRule {
                        threshold: random.usize(1..4),
                        ..Default::default()
                    });
                    policy.withhold = [Check::Network, Check::StrayProcess, Check::LeftoverProcess]
                        .into_iter()
                        .filter(|_| random.bool())
                        .collect();
                    policy.levels.insert(FaultCode(HARMLESS), Level::named()[random.usize(..8)].1);
                });
            }
            18 => bench.now.unix_ms = random.u64(..4_000_000_000_000),
            19 | 20 => self.restart(seen),
            21 if random.u8(..4) == 0 => self.reboot(),
            _ => {}
        }
    }

    fn restart(&mut self, seen: &mut Seen) {
        self.step(Duration::ZERO, seen);
        self.step(Duration::ZERO, seen);
        let before = self.verdicts();
        seen.restarts_in_mid_repair += usize::from(self.bench.on_disk.reset.is_some());
        self.resume("same");
        assert_eq!(self.verdicts(), before, "a restart changed a verdict");
    }

    fn reboot(&mut self) {
        for (chip, truth) in self.bench.chips.iter_mut().enumerate() {
            (truth.pod, truth.pids, self.init_container[chip]) = (None, Some(Vec::new()), None);
        }
        self.resume("another");
    }

    /// As from the state file, with the wall clock anywhere.
    fn resume(&mut self, boot_id: &str) {
        self.bench.decide();
        let bench = self.bench.write();
        let written = Clocks { boot_id: "same".into(), uptime_ms: 5, unix_ms: bench.now.unix_ms };
        let stepped = Clocks {
            boot_id: boot_id.into(),
            uptime_ms: 5,
            unix_ms: self.random.u64(..4_000_000_000_000),
        };
        let (state, moment) = (bench.on_disk.clone(), bench.now.at);
        let mut file =
            StateFile { version: VERSION, written, state, policy: BTreeMap::new(), moment };
        bench.now = Timestamp { at: file.resume(&stepped), unix_ms: stepped.unix_ms };
        bench.on_disk = file.state;
        bench.restart();
    }

    fn step(&mut self, time: Duration, seen: &mut Seen) {
        let now = self.bench.now.at + time;
        for (chip, truth) in self.bench.chips.iter_mut().enumerate() {
            truth.gone &= self.booting_until[chip].take_if(|until| now >= *until).is_none();
            if self.init_container[chip].is_some_and(|since| now.since(since) > 400 * SECOND) {
                truth.pids = truth.pids.as_ref().map(|_| vec![99]);
            }
        }
        let verdicts = {
            self.bench.skip(time);
            self.verdicts()
        };
        for order in std::mem::take(&mut self.bench.resets) {
            seen.resets += 1;
            let target =
                (0..CHIPS).find(|chip| self.bench.chips[*chip].device.id == order.target).unwrap();
            for chip in [target, target ^ 1] {
                let truth = &mut self.bench.chips[chip];
                let in_use = truth.pod.is_some()
                    || truth.pids != Some(Vec::new())
                    || self.init_container[chip].is_some();
                assert!(!in_use, "chip {chip} was reset while in use");
                truth.codes.retain(|_| self.random.u8(..4) == 0);
                (truth.gone, self.booting_until[chip]) =
                    (true, Some(now + self.random.u32(1..120) * SECOND));
            }
            self.bench.observe(Observation::Reset(ResetReport::Issued));
        }
        let policy = self.bench.core.parts.policy.clone();
        for (chip, (offered, ..)) in verdicts.into_iter().enumerate() {
            let truth = &self.bench.chips[chip];
            let harmful =
                truth.codes.iter().any(|code| policy.levels[&FaultCode(*code)] > Level::SubHealth);
            assert!(
                !offered || !(harmful || truth.gone || self.cordoned[chip] || self.banned[chip]),
                "chip {chip} was offered while unfit"
            );
            let for_good = |reason: &Reason| matches!(reason.cause, Cause::Escalation { rule: Rule::Frequency, code, .. } if code.0 == TWO_STRIKES);
            self.banned[chip] |= self.bench.view(chip).reasons.iter().any(for_good);
            seen.separations += usize::from(self.banned[chip]);
        }
    }
}

#[test]
fn the_invariants_hold_for_months() {
    let mut seen = Seen::default();
    for seed in 0..2 {
        let mut world = World {
            bench: Bench::with(CHIPS as u32, |policy| policy.hot_reset = true),
            random: fastrand::Rng::with_seed(seed),
            cordoned: [false; CHIPS],
            banned: [false; CHIPS],
            init_container: [None; CHIPS],
            booting_until: [None; CHIPS],
        };
        world.bench.tick();
        while world.bench.now.at < Moment::default() + 90 * 24 * HOUR {
            world.disturb(&mut seen);
            let longest = [1, 5, 30, 30, 90, 90, 600, 6 * 3600][world.random.usize(..8)];
            let time = world.random.u32(..=longest) * SECOND;
            world.step(time, &mut seen);
        }
    }
    assert!(
        seen.resets > 50 && seen.separations > 100 && seen.restarts_in_mid_repair > 20,
        "too tame: {seen:?}"
    );
}
