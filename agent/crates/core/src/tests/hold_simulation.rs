//! Weeks of random faults, jobs, permits and restarts under `reset-when-busy: evict`, judged against
//! the simulated truth. A pod ends when the core asks for its chip to be emptied.

use super::holding::{emptying, grant, replica, watch};
use super::*;

const CHIPS: usize = 4;
/// The name of a pod that no controller would replace.
const BARE: &str = "bare";
const HOLD_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Default, Debug)]
struct Seen {
    holds: usize,
    evictions: usize,
    resets: usize,
    given_up: usize,
    restarts_in_a_hold: usize,
}

/// What has been seen of one reset group.
#[derive(Clone, Copy, Default)]
struct History {
    held_since: Option<Moment>,
    /// When its last hold ended, unless a reset has been made since.
    fruitless_hold_ended: Option<Moment>,
}

struct World {
    bench: Bench,
    random: fastrand::Rng,
    permitted: bool,
    faulty_since: [Option<Moment>; CHIPS],
    groups: [History; CHIPS / 2],
    seen: Seen,
}

impl World {
    fn disturb(&mut self) {
        let chip = self.random.usize(..CHIPS);
        let offered = self.bench.view(chip).offered();
        let truth = &mut self.bench.chips[chip];
        match self.random.u8(..40) {
            0..=2 => truth.codes = vec![RESTART],
            3 => truth.codes.clear(),
            4..=15 if offered && truth.pod.is_none() => {
                let is_bare = self.random.u8(..5) == 0;
                truth.pod = Some(if is_bare { BARE.into() } else { format!("job-{chip}") });
            }
            16 | 17 => truth.pod = None,
            18 if truth.pod.is_none() => truth.pids = self.random.bool().then(|| vec![7]),
            19..=23 => truth.pids = Some(Vec::new()),
            24 | 25 => self.permitted = self.random.u8(..4) > 0,
            26 | 27 => self.bench.disk_full = self.random.u8(..6) == 0,
            28 | 29 if !self.bench.disk_full => {
                self.bench.decide();
                self.seen.restarts_in_a_hold +=
                    usize::from(self.bench.write().on_disk.hold.is_some());
                self.bench.restart();
            }
            _ => {}
        }
    }

    fn step(&mut self, time: Duration) {
        let bench = &mut self.bench;
        let pod = |name: &str| match name {
            BARE => Pod { controller: None, ..replica(name) },
            _ => replica(name),
        };
        let pods: Vec<_> =
            bench.chips.iter().filter_map(|chip| chip.pod.as_deref()).map(pod).collect();
        watch(bench, pods).input(Input::Permit(Permit::Absent));
        if self.permitted {
            grant(bench);
        }
        for (since, truth) in self.faulty_since.iter_mut().zip(&bench.chips) {
            *since = (!truth.codes.is_empty()).then(|| since.unwrap_or(bench.now.at));
        }
        let snapshot = bench.skip(time).decide().snapshot;
        for group in 0..CHIPS / 2 {
            self.check(group, &snapshot.chips[group * 2..][..2]);
        }
        for command in std::mem::take(&mut self.bench.resets) {
            self.seen.resets += 1;
            let cures = self.random.u8(..8) > 0;
            for (chip, truth) in self.bench.chips.iter_mut().enumerate() {
                if command.group.contains(&truth.device.id) {
                    assert_eq!(truth.pod, None, "chip {chip} was reset while in use");
                    truth.codes.retain(|_| !cures);
                    self.groups[chip / 2] = History::default();
                }
            }
            self.bench.observe(Observation::Reset(ResetReport::Issued));
        }
    }

    fn check(&mut self, group: usize, views: &[ChipView]) {
        let (now, members) = (self.bench.now.at, group * 2..group * 2 + 2);
        let history = &mut self.groups[group];
        assert_eq!(emptying(&views[0]), emptying(&views[1]), "half a group is held");
        let Some(evicts) = emptying(&views[0]) else {
            let in_reset = views[0].reasons.iter().any(|reason| reason.cause.kind() == "resetting");
            if !in_reset && let Some(since) = history.held_since.take() {
                history.fruitless_hold_ended = Some(now);
                self.seen.given_up += usize::from(now.since(since) >= HOLD_TIMEOUT);
            }
            return;
        };
        let lasted = |since: &Moment| now.since(*since) >= Recovery::default().evict_delay;
        let faults = &self.faulty_since[members.clone()];
        assert!(faults.iter().flatten().any(lasted), "a group is held without a lasting fault");
        if history.held_since.is_none() {
            self.seen.holds += 1;
            assert!(self.permitted, "a hold began without a permit");
            let has_paused = |ended| now.since(ended) >= 2 * HOLD_TIMEOUT;
            assert!(history.fruitless_hold_ended.is_none_or(has_paused), "a hold came too soon");
        }
        let since = *history.held_since.get_or_insert(now);
        assert!(now.since(since) < HOLD_TIMEOUT, "a hold outlasted its time");
        if evicts {
            assert!(self.bench.on_disk.hold.is_some() && !self.bench.disk_full);
            for truth in &mut self.bench.chips[members] {
                let is_stray = truth.pod.is_none() && truth.pids != Some(Vec::new());
                assert!(truth.pod.as_deref() != Some(BARE) && !is_stray, "evicted for nothing");
                if self.random.bool() && truth.pod.take().is_some() {
                    self.seen.evictions += 1;
                }
            }
        }
    }
}

#[test]
fn healthy_chips_are_held_and_emptied_only_for_a_reset_that_can_follow() {
    let mut bench =
        Bench::with(CHIPS as u32, |policy| (policy.hot_reset, policy.repeat) = (true, None));
    bench.core.parts.recovery = Recovery {
        reset_when_busy: ResetWhenBusy::Evict,
        reset_hold_timeout: HOLD_TIMEOUT,
        evict_pods: EvictPods::On,
        ..Recovery::default()
    };
    bench.tick().restart();
    let mut world = World {
        bench,
        random: fastrand::Rng::with_seed(9),
        permitted: true,
        faulty_since: [None; CHIPS],
        groups: Default::default(),
        seen: Seen::default(),
    };
    while world.bench.now.at < Moment::default() + 28 * 24 * HOUR {
        world.disturb();
        let longest = [1, 5, 30, 30, 90, 90, 600, 3 * 3600][world.random.usize(..8)];
        let time = world.random.u32(..=longest) * SECOND;
        world.step(time);
    }
    let Seen { holds, evictions, resets, given_up, restarts_in_a_hold } = world.seen;
    let counts = [holds, evictions, resets, given_up, restarts_in_a_hold];
    assert!(counts.iter().all(|count| *count >= 10), "too tame: {:?}", world.seen);
}
