//! A month in the life of each simulated machine. Its recorded readings are played to the core,
//! with the default policy, on a clock that the test moves.
//!
//! Around each event the readings come at their usual intervals. To be quick, the quiet hours in
//! between have a reading every 3 hours, and a long `answer-timeout` keeps that from being a gap.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_agent_core::{Core, CoreConfig};
use npu_agent_model::{
    BackendKind, Cause, Discovery, HOUR, Input, LINK_DOWN, Mode, Observation, Policy, Rates,
    Timestamp, Timing, Uptime,
};
use npu_hal::{Assertion, DeviceId, FaultEvent, Group, Health, Severity};
use npu_hal_mock::CATALOGUE;

use super::scenes::{Recorder, Recording, Scene};
use crate::node::SERVER;

const SECOND: Duration = Duration::from_secs(1);
const TIMING: Timing = Timing {
    poll_interval: SECOND,
    answer_timeout: Duration::from_secs(4 * 3600),
    recovery_delay: Duration::from_secs(5),
    process_grace: None,
    boot_grace: Duration::from_secs(60),
    boot_timeout: Duration::from_secs(180),
    reset_idle: Duration::from_secs(60),
    rates: Rates::USUAL,
};

/// What happens to healthy hardware.
const EVENTS: [fn(&mut Life); 9] = [
    |life| life.play(Scene::Idle, 90).play(Scene::Starting, 20).play(Scene::Busy, 60).done(),
    |life| life.play(Scene::Asleep, 240).done(),
    |life| life.play(Scene::Hot, 45).play(Scene::Busy, 15).play(Scene::Hot, 45).done(),
    |life| life.play(Scene::NearWrap, 180).play(Scene::Wrapped, 120).done(),
    |life| life.drop_link(1).play(Scene::FewErrors, 180).done(),
    |life| life.play(Scene::NoCable, 180).play(Scene::NoModule, 180).done(),
    |life| life.play(Scene::Training, 60).done(),
    |life| life.play(Scene::Hot, 45).wait(5 * HOUR).play(Scene::Hot, 45).done(),
    |life| {
        life.gone = true;
        life.play(Scene::Training, 120).drop_link(6).gone = false;
        life.play(Scene::Training, 60).play(Scene::CountersRestarted, 120).done();
    },
];

struct Life {
    core: Core,
    recording: Recording,
    now: Timestamp,
    seconds: u64,
    /// The chips whose readings are played. All of them answer polls.
    watched: Vec<DeviceId>,
    gone: bool,
    /// The first evidence for each kind of degradation.
    found: BTreeMap<&'static str, String>,
}

impl Life {
    fn new(recording: Recording) -> Self {
        let (recovery, drivers) = (Default::default(), vec![BackendKind::Ascend]);
        let config = CoreConfig { timing: TIMING, mode: Mode::Chips, recovery, drivers };
        let (now, devices) = (Timestamp::default(), recording.devices.clone());
        let core = Core::new(config, Policy::default().into(), Default::default(), now);
        let watched: Vec<_> = devices.iter().map(|device| device.id.clone()).collect();
        let discovery = Discovery { described: watched.clone(), ..Discovery::default() };
        let found = BTreeMap::new();
        let mut life = Self { core, recording, now, seconds: 0, watched, gone: false, found };
        for device in devices {
            life.observe(Observation::Described(Box::new(device)));
        }
        life.observe(Observation::Discovery(discovery));
        life
    }

    fn observe(&mut self, observation: Observation) {
        self.core.handle(Input::Driver(observation), self.now);
    }

    fn wait(&mut self, time: Duration) -> &mut Self {
        self.now.at = self.now.at + time;
        self.seconds += time.as_secs();
        self
    }

    fn read(&mut self, scene: Scene, every_group: bool) {
        if every_group {
            for device in &self.recording.devices {
                let present = Health::Present { alarm: None, codes: Ok(Vec::new()) };
                let health = Ok(if self.gone { Health::Gone } else { present });
                self.core.handle(
                    Input::Driver(Observation::Health(device.id.clone(), health)),
                    self.now,
                );
            }
        }
        for (id, group, sample) in &self.recording.scenes[&scene] {
            let is_due = every_group || matches!(group, Group::Utilization | Group::Sensors);
            if is_due && self.watched.contains(id) {
                let sample =
                    Observation::Sample(id.clone(), *group, sample.clone(), Uptime::default());
                self.core.handle(Input::Driver(sample), self.now);
            }
        }
        // A finding lasts for minutes, so none can hide between two decisions.
        if every_group {
            let snapshot = self.core.advance(self.now).snapshot;
            assert_eq!(snapshot.chips.len(), self.recording.devices.len());
            for reason in snapshot.chips.iter().flat_map(|chip| &chip.reasons) {
                if let Cause::Degraded { sign, evidence } = &reason.cause {
                    self.found.entry(sign.kind()).or_insert_with(|| evidence.clone());
                }
            }
        }
    }

    fn play(&mut self, scene: Scene, seconds: u64) -> &mut Self {
        for _ in 0..seconds / 5 {
            self.wait(5 * SECOND);
            self.read(scene, self.seconds.is_multiple_of(60));
        }
        self
    }

    fn drop_link(&mut self, times: usize) -> &mut Self {
        for assertion in [Assertion::Raised, Assertion::Recovered].repeat(times) {
            let (code, severity, text) = (LINK_DOWN, Severity::Major, String::new());
            let event = FaultEvent { code, assertion, severity, text };
            self.observe(Observation::Event(self.watched[0].clone(), event));
        }
        self
    }

    /// Ends an event with a minute of ordinary work.
    fn done(&mut self) {
        self.play(Scene::Busy, 60);
    }

    /// Every chip begins idle and then works. The last one goes on to have an event each day.
    fn month(mut self, on_day_17: fn(&mut Self)) -> BTreeMap<&'static str, String> {
        self.play(Scene::Idle, 120).play(Scene::Busy, 120);
        self.watched.drain(..self.watched.len() - 1);
        let mut random = fastrand::Rng::with_seed(910);
        let mut events = EVENTS.iter().cycle();
        for hour in (0..30 * 24).step_by(3) {
            let scene = random.choice([Scene::Idle, Scene::Busy, Scene::Asleep]).unwrap();
            self.wait(3 * HOUR).read(scene, true);
            if hour % 24 == 0 {
                self.play(Scene::Busy, 60);
                events.next().unwrap()(&mut self);
            } else if hour == 17 * 24 + 6 {
                on_day_17(&mut self);
            }
        }
        self.found
    }
}

#[test]
fn a_healthy_month_on_each_machine_gives_no_reason() {
    let recorders = Vec::from_iter(CATALOGUE.iter().map(|(name, _)| (name, Recorder::start(name))));
    let recordings = Vec::from_iter(recorders.into_iter().map(|(name, it)| (name, it.finish())));
    for (name, recording) in recordings {
        assert_eq!(Life::new(recording).month(|_| {}), BTreeMap::new(), "{name}");
    }
}

#[test]
fn one_bad_day_in_that_month_is_found_with_the_default_policy() {
    let found = Life::new(Recorder::start(SERVER).finish()).month(|life| {
        life.play(Scene::Hot, 120).play(Scene::Flapped, 120).play(Scene::Worn, 60);
        life.play(Scene::Training, 120);
    });
    let kinds = ["link-degraded", "link-flapping", "memory-wear", "pcie-degraded", "throttled"];
    assert!(found.keys().eq(&kinds), "{found:?}");
    assert!(
        found["throttled"].starts_with("500 of 1800 MHz for 1m at 104 °C: too hot"),
        "{found:?}"
    );
    assert_eq!(found["link-flapping"], "the network link dropped 8 times within 15m");
    assert_eq!(found["memory-wear"], "60 retired pages; the memory is worn out at 64");
}
