mod acceptance;
mod backends;
mod container_bench;
mod container_simulation;
mod containers;
mod degradation;
mod degradation_bench;
mod eviction;
mod eviction_bench;
mod eviction_simulation;
mod fabric;
mod grading;
mod hold_simulation;
mod holding;
mod lease_simulation;
mod leases;
mod nearness;
mod pause;
mod readiness;
mod records;
mod repair;
mod rules;
mod sharing;
mod simulation;
mod throttling;
mod transitions;
mod watching;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use npu_agent_model::*;
use npu_agent_state::{Clocks, PersistedState, StateFile, VERSION};
use npu_hal::{
    Assertion, Device, DeviceId, Error, ErrorKind, FaultCode, FaultEvent, Group, Health,
    PhysicalId, Process, ResetChannel, ResetPlan, Sample, Severity,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{Core, CoreConfig, Output};

const SECOND: Duration = Duration::from_secs(1);
const TIMING: Timing = Timing::USUAL;
const HARMLESS: u64 = 0x80E0_0209;
const PRE_SEPARATE: u64 = 0x8118_043C;
/// It has no frequency rule.
const RESTART: u64 = 0x80E1_8000;
const TWO_STRIKES: u64 = 0x80E0_1801;
const SEPARATE: u64 = 0x80E1_8402;
const LINK_DOWN: u64 = 0x8107_8603;
const UNKNOWN: u64 = 0x1234_5678;

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(910),
        failure_persistence: None,
        ..Default::default()
    }
}

/// In reset groups of two.
pub fn device(number: u32) -> Device {
    let mut device = Device::default();
    (device.id, device.physical) = (DeviceId(format!("chip-{number}")), PhysicalId(number));
    device.reset = Some(ResetPlan { group: number / 2, channels: vec![ResetChannel::InBand] });
    device.fabric.switched = true;
    device
}

/// How a chip really is.
#[derive(Clone, Default)]
struct Truth {
    device: Device,
    codes: Vec<u64>,
    gone: bool,
    pod: Option<String>,
    /// `None` if they cannot be listed.
    pids: Option<Vec<u32>>,
}

/// A core on a clock that the test moves. Single inputs go to chip 0; `tick` reports every truth.
struct Bench {
    core: Core,
    now: Timestamp,
    chips: Vec<Truth>,
    disk_full: bool,
    /// Whether a chip that answers has also finished booting.
    boots: bool,
    on_disk: PersistedState,
    unwritten: Option<(u64, PersistedState)>,
    resets: Vec<ResetCommand>,
}

impl Bench {
    fn new() -> Self {
        Self::with(1, |_| {})
    }

    fn with(chips: u32, change: impl FnOnce(&mut Policy)) -> Self {
        let mut policy = Policy::default();
        change(&mut policy);
        let truth =
            |number| Truth { device: device(number), pids: Some(Vec::new()), ..Truth::default() };
        let mut bench = Self {
            core: Core::new(
                CoreConfig {
                    timing: TIMING,
                    mode: Mode::Chips,
                    recovery: Default::default(),
                    drivers: vec![BackendKind::Ascend],
                },
                policy.into(),
                PersistedState::default(),
                Timestamp::default(),
            ),
            now: Timestamp::default(),
            chips: (0..chips).map(truth).collect(),
            disk_full: false,
            boots: true,
            on_disk: PersistedState::default(),
            unwritten: None,
            resets: Vec::new(),
        };
        bench.open_driver();
        bench
    }

    fn open_driver(&mut self) -> &mut Self {
        for truth in self.chips.clone() {
            self.observe(Observation::Described(Box::new(truth.device)));
        }
        self.discover(self.chips.iter().map(|truth| truth.device.id.clone()).collect())
    }

    /// As after `kill -9`, with only what reached the disk.
    fn restart(&mut self) -> &mut Self {
        let memory = serde_json::from_str(&serde_json::to_string(&self.on_disk).unwrap()).unwrap();
        (self.core, self.unwritten) = (
            Core::new(
                CoreConfig {
                    timing: TIMING,
                    mode: Mode::Chips,
                    recovery: self.core.parts.recovery,
                    drivers: vec![BackendKind::Ascend],
                },
                self.core.parts.policy.clone(),
                memory,
                self.now,
            ),
            None,
        );
        self.decide();
        self.open_driver().tick()
    }

    fn reboot(&mut self) -> &mut Self {
        self.on_disk.rebooted(Duration::ZERO);
        self.restart()
    }

    fn change_policy(&mut self, change: impl FnOnce(&mut Policy)) -> &mut Self {
        let mut policy = Policy::clone(&self.core.parts.policy);
        change(&mut policy);
        self.input(Input::Policy(policy.into()))
    }

    fn input(&mut self, input: Input) -> &mut Self {
        self.core.handle(input, self.now);
        self
    }

    fn observe(&mut self, observation: Observation) -> &mut Self {
        self.input(Input::Driver(observation))
    }

    fn act(&mut self, chip: usize, action: Action) -> Result<CommandOutcome, CommandError> {
        self.core.act(&chip.to_string(), action, self.now)
    }

    fn discover(&mut self, described: Vec<DeviceId>) -> &mut Self {
        self.observe(Observation::Discovery(Discovery { described, ..Discovery::default() }))
    }

    fn health(&mut self, health: Result<Health, Error>) -> &mut Self {
        self.observe(Observation::Health(device(0).id, health))
    }

    fn poll(&mut self, alarm: Option<Severity>, codes: &[u64]) -> &mut Self {
        self.health(Ok(present(alarm, codes)))
    }

    fn well(&mut self) -> &mut Self {
        self.poll(None, &[])
    }

    fn fail(&mut self) -> &mut Self {
        self.health(Err(Error::new(ErrorKind::Failed, "health", "timed out")))
    }

    fn event_on(
        &mut self,
        chip: usize,
        code: u64,
        assertion: Assertion,
        severity: Severity,
    ) -> &mut Self {
        let event = FaultEvent { code: FaultCode(code), assertion, severity, text: String::new() };
        self.observe(Observation::Event(device(chip as u32).id, event))
    }

    fn event(&mut self, code: u64, assertion: Assertion, severity: Severity) -> &mut Self {
        self.event_on(0, code, assertion, severity)
    }

    /// Reports how every chip really is, and lets the core decide and the disk catch up.
    fn tick(&mut self) -> &mut Self {
        let ids: Vec<_> = self.chips.iter().map(|truth| truth.device.id.clone()).collect();
        let mut holders = Vec::new();
        for Truth { device: Device { id, .. }, codes, gone, pod, pids } in self.chips.clone() {
            let alarm = (!codes.is_empty()).then_some(Severity::Major);
            self.observe(Observation::Health(
                id.clone(),
                Ok(if gone { Health::Gone } else { present(alarm, &codes) }),
            ));
            let progress = self.core.parts.remediation.progress(&ids.iter().collect::<Vec<_>>());
            if !gone && self.boots && (progress.any_unbooted || progress.checking) {
                self.observe(Observation::Booted(id.clone()));
            }
            self.observe(Observation::Sample(
                id.clone(),
                Group::Processes,
                processes(pids.as_deref(), 0),
                Uptime::default(),
            ));
            holders.extend(pod.map(|pod| {
                (
                    KubeletId(id.0),
                    ContainerRef { namespace: "default".into(), pod, container: "main".into() },
                )
            }));
        }
        self.input(Input::Holders(Ok(holders))).decide();
        self.write()
    }

    fn write(&mut self) -> &mut Self {
        if self.disk_full {
            return self.input(Input::Stored(Err("no space".into())));
        }
        let revision = self.unwritten.take().map_or(
            self.core.parts.checkpoint.status().latest,
            |(revision, memory)| {
                self.on_disk = memory;
                revision
            },
        );
        self.input(Input::Stored(Ok(revision)))
    }

    fn decide(&mut self) -> Output {
        let decision = self.core.advance(self.now);
        self.unwritten = decision
            .state
            .clone()
            .map(|state| (decision.revision, state))
            .or(self.unwritten.take());
        self.resets.extend(decision.reset.clone());
        decision
    }

    /// Time passes with no news.
    fn wait(&mut self, milliseconds: u64) -> &mut Self {
        self.now.at = self.now.at + Duration::from_millis(milliseconds);
        self.decide();
        self
    }

    /// Time passes in one step, in which nothing has changed.
    fn skip(&mut self, time: Duration) -> &mut Self {
        self.now.at = self.now.at + time;
        self.tick()
    }

    fn run(&mut self, seconds: u32) -> &mut Self {
        (0..seconds).for_each(|_| _ = self.skip(SECOND));
        self
    }

    /// A fault that both an event and polls report, and that is over 10 s later.
    fn blip(&mut self, chip: usize, code: u64) -> &mut Self {
        self.chips[chip].codes.push(code);
        self.event_on(chip, code, Assertion::Raised, Severity::Major).run(2);
        self.chips[chip].codes.pop();
        self.event_on(chip, code, Assertion::Recovered, Severity::Major).run(8)
    }

    fn view(&mut self, chip: usize) -> ChipView {
        self.decide().snapshot.chips[chip].clone()
    }

    fn chip(&mut self) -> ChipView {
        self.view(0)
    }

    fn kinds(&mut self, chip: usize) -> Vec<&'static str> {
        self.view(chip).reasons.iter().map(|reason| reason.cause.kind()).collect()
    }

    fn impact(&mut self) -> Option<Impact> {
        self.chip().reasons.first().map(|reason| reason.impact)
    }

    fn separated(&mut self) -> bool {
        self.kinds(0).contains(&"separation")
    }
}

fn present(alarm: Option<Severity>, codes: &[u64]) -> Health {
    Health::Present { alarm, codes: Ok(codes.iter().copied().map(FaultCode).collect()) }
}

fn processes(pids: Option<&[u32]>, cpu_milliseconds: u64) -> Sample {
    let process = |pid: &u32| {
        let mut process = Process::default();
        (process.pid, process.cpu_milliseconds) = (*pid, Some(cpu_milliseconds));
        process
    };
    let mut sample = Sample::default();
    sample.processes = pids.map(|pids| pids.iter().map(process).collect());
    sample
}

fn crash() -> Input {
    Input::DriverNotOpen(BackendKind::Ascend, DriverState::Unavailable("crashed".into()))
}
