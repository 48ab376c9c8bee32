//! A core with four chips, and the valid states from which fuzzing starts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use npu_agent_core::{Core, CoreConfig, Output};
use npu_agent_engine::clock::Clock;
use npu_agent_engine::{Engine, EngineConfig, NodeReader};
use npu_agent_mindcluster::{host_faults, switch_faults};
use npu_agent_model::{
    Action, Alarm, ContainerRef, Discovery, Extent, IdMapping, Input, KubeletId, Lease, LeaseItem,
    Level, Mode, Moment, Observation, OperatorEdit, Owner, Policy, Program, Rates, Recovery,
    Snapshot, Source, Timestamp, Timing, Uptime,
};
use npu_agent_state::{Clocks, PersistedState, StateFile, VERSION};
use npu_hal::ascend::switches::SwitchFault;
use npu_hal::{
    BackendKind, Device, DeviceId, Error, ErrorKind, FaultCode, Group, Health, Partition,
    PhysicalId, Quantity, Sample, Severity,
};
use serde_json::{Value, json};

const CHIPS: u32 = 4;
/// The default settings.
const TIMING: Timing = Timing {
    poll_interval: Duration::from_secs(1),
    answer_timeout: Duration::from_secs(10),
    recovery_delay: Duration::from_secs(5),
    process_grace: Some(Duration::from_secs(60)),
    boot_grace: Duration::from_secs(60),
    boot_timeout: Duration::from_secs(180),
    reset_idle: Duration::from_secs(60),
    rates: Rates::USUAL,
};

fn id(chip: u32) -> DeviceId {
    DeviceId(format!("Ascend910-{chip}"))
}

fn device(chip: u32) -> Device {
    let mut device: Device = serde_json::from_value(json!({
        "resource": "huawei.com/Ascend910",
        "identity": {"family": "Ascend910A3", "splittable_cores": 8, "hbm_mib": 1000},
        "reset": {"group": chip, "channels": ["in-band", "out-of-band"]},
        "fabric": {"switched": chip == 2},
        "templates": [{"name": "vir02", "cores": 2}],
        "partition_numbers": {"start": 100 + 16 * chip, "end": 116 + 16 * chip},
    }))
    .unwrap();
    device.id = id(chip);
    device.physical = PhysicalId(chip);
    device
}

fn holder(pod: &str) -> ContainerRef {
    ContainerRef { namespace: "default".into(), pod: pod.into(), container: "main".into() }
}

pub struct Node {
    core: Core,
    pub now: Timestamp,
    pub state: PersistedState,
    pub reader: NodeReader,
}

impl Node {
    pub fn start(mode: Mode, state: PersistedState, at: Moment) -> Self {
        let (recovery, drivers) = (Recovery::default(), vec![BackendKind::Ascend]);
        let policy = Arc::new(Policy::default());
        let now = Timestamp { at, unix_ms: 1_800_000_000_000 };
        // The engine never runs. It only provides a reader, for `show` to put snapshots in.
        let (_, links) = Engine::new(
            EngineConfig {
                timing: TIMING,
                mode,
                recovery,
                drivers: drivers.clone(),
                program: Program::Agent,
                registers: true,
                http_address: ([127, 0, 0, 1], 0).into(),
            },
            policy.clone(),
            PersistedState::default(),
            Clock::new(at),
        );
        let config = CoreConfig { timing: TIMING, mode, recovery, drivers };
        let core = Core::new(config, policy, state.clone(), now);
        Self { core, now, state, reader: links.reader }
    }

    /// The sample counts as measured now.
    fn sample(&mut self, chip: u32, group: Group, sample: Sample) {
        let measured = Uptime(self.now.at.since(Moment::default()));
        self.observe(Observation::Sample(id(chip), group, sample, measured));
    }

    fn observe(&mut self, observation: Observation) {
        self.core.handle(Input::Driver(observation), self.now);
    }

    pub fn after(&mut self, seconds: u64) -> Arc<Snapshot> {
        self.now.at = self.now.at + Duration::from_secs(seconds);
        let Output { snapshot, deadline, state, revision, .. } = self.core.advance(self.now);
        assert!(deadline > self.now.at, "time stands still, and the engine would spin");
        if let Some(state) = state {
            self.state = state;
        }
        self.core.handle(Input::Stored(Ok(revision)), self.now);
        snapshot
    }

    pub fn open_driver(&mut self, describe: bool) {
        for chip in 0..CHIPS {
            if describe {
                self.observe(Observation::Described(Box::new(device(chip))));
            }
            self.observe(Observation::Partitions(id(chip), Ok(Vec::new())));
            self.poll(chip, &[]);
            let mut idle = Sample::default();
            idle.processes = Some(Vec::new());
            self.sample(chip, Group::Processes, idle);
        }
        let described = (0..CHIPS).map(id).collect();
        self.observe(Observation::Discovery(Discovery { described, ..Discovery::default() }));
        self.core.handle(
            Input::Holders(Ok(vec![(KubeletId::named_after(&id(2)), holder("job"))])),
            self.now,
        );
    }

    fn poll(&mut self, chip: u32, codes: &[u64]) {
        let alarm = codes.first().map(|_| Severity::Major);
        let codes = Ok(codes.iter().copied().map(FaultCode).collect());
        self.observe(Observation::Health(id(chip), Ok(Health::Present { alarm, codes })));
    }

    /// Asks for vNPUs of chip 0 and shares of chip 1. These may be refused.
    pub fn lease(&mut self, pods: [&str; 2]) {
        let share = Extent::Share { percent: 30, memory_mib: 100 };
        for (chip, extent) in [(0, Extent::Partition { template: "vir02".into() }), (1, share)] {
            for pod in pods {
                let uid = format!("{pod}-{chip}");
                let ids = [KubeletId(format!("npu-core-{uid}"))].into();
                let owner = Owner::Pod { uid: uid.clone(), name: holder(&uid).pod_name(), ids };
                let lease = Lease::new(uid, owner, vec![LeaseItem::new(id(chip), extent.clone())]);
                let _ = self.core.lease(lease, self.now.at);
            }
        }
    }

    /// Gives chip 2 most kinds of fault, and asks for a reset of chip 3.
    pub fn inject_faults(&mut self) {
        let mut failed = Sample::default();
        failed.errors.push(Error::new(ErrorKind::Failed, "ports", "no answer"));
        let mut down = Sample::default();
        down.values = vec![(Quantity::FabricPortsDown, 1.0), (Quantity::NetworkPortsDown, 1.0)];
        for sample in [failed.clone(), down, failed] {
            self.sample(2, Group::Network, sample);
        }
        for codes in [&[0x80E0_1801][..], &[], &[0x80E0_1801, 0x8107_8603]] {
            self.poll(2, codes);
        }
        let _ = self.core.act("3", Action::Reset, self.now);
    }
}

/// A state with something in as many of its parts as one node can have.
pub fn busy_state() -> Value {
    let mut node = Node::start(Mode::Cores, PersistedState::default(), Moment::default());
    node.open_driver(true);
    node.after(1);
    node.lease(["a", "b"]);
    node.after(0);
    node.after(0);
    let partition =
        json!({"id": "Ascend910-2c-100-0", "number": 100, "template": device(0).templates[0]});
    let partition: Partition = serde_json::from_value(partition).unwrap();
    node.observe(Observation::Partitions(id(0), Ok(vec![partition])));
    node.inject_faults();
    node.core.act("2", Action::Cordon { note: Some("fan".into()) }, node.now).unwrap();
    let (code, level) = (FaultCode(0x80E1_8005), Level::ManuallySeparate);
    node.core.handle(
        Input::Operator(OperatorEdit::Adopt {
            chip: id(2),
            die_id: None,
            code,
            level,
            unix_ms: None,
        }),
        node.now,
    );
    let mapping = IdMapping { chip: id(2), pod: holder("job").pod_name(), uid: "job".into() };
    node.core
        .handle(Input::IdsMapped(vec![(KubeletId::named_after(&id(3)), Some(mapping))]), node.now);
    let fault = SwitchFault {
        alarm_id: 0x00F1_FEF5,
        fault_id: 155_912,
        peer_kind: 1,
        peer_id: 2,
        switch: 0,
        port: 5,
        severity: 1,
        assertion: 1,
        reserved: [0; 6],
        serials: [0; 2],
        raised_unix_ms: 5,
        additional: [0; 72],
    };
    let alarm = npu_hal::bmc::Alarm { code: 0x2C00_0031, severity: 0, part: 3, number: 1 };
    let alarm = Alarm { level: Level::NotHandle, ..host_faults::alarm(&alarm) };
    node.observe(Observation::Alarms(Source::Host, Some(vec![alarm])));
    node.observe(Observation::Alarms(Source::Switch, Some(switch_faults::alarms(&[fault]))));
    assert_eq!(node.after(1).leases.len(), 4);
    let written = Clocks { boot_id: "boot-0".into(), uptime_ms: 1000, unix_ms: node.now.unix_ms };
    let file = StateFile {
        version: VERSION,
        written,
        state: node.state,
        policy: BTreeMap::new(),
        moment: node.now.at,
    };
    let file = json!(file);
    assert!(file["memory"]["repair"].is_object());
    file
}

/// A state with the parts that [`busy_state`] lacks: a hold, stopped containers, an
/// acceptance test, a sign of degradation and a chip that has left.
pub fn repairing_state() -> Value {
    let since = json!({"at": 0, "unix_ms": 1_800_000_000_000_u64});
    let record = json!({
        "cordon": {"since": since},
        "budget": {"spent": [0], "failures": 1, "holds": {"count": 1, "ended": 0, "why": "busy"}},
        "tests": {
            "needed": {"since": since, "after": "reset"}, "under_way": true, "inconclusive": 1,
            "tests_with_faults": 1, "not_before": 5,
            "last": {"outcome": "failed", "summary": "bad", "output": "", "ended": since, "duration_ms": 1},
        },
    });
    let finding = json!({"times": 1, "working_links": [1], "active": {"sign": "overheated", "since": since, "evidence": "hot"}});
    let container = json!({
        "key": {"runtime": "docker", "socket": "/run/docker.sock", "namespace": "", "id": "c", "created": "1"},
        "run": "1", "step": "stopped", "since": since, "chips": {"Ascend910-0": []}, "attempts": 1,
    });
    let round = json!({
        "target": id(0), "group": [id(0)], "since": 0, "failures_before": 0,
        "has_stopped_any": true, "reset_began": false,
    });
    let state = json!({
        "version": VERSION,
        "written": Clocks { boot_id: "boot-0".into(), uptime_ms: 1000, unix_ms: 1_800_000_000_000 },
        "memory": {
            "chips": [{"device": device(0), "record": record, "degradation": {"throttled": finding}}],
            "absent": [{"die_id": "D9", "slot": id(1), "record": record}],
            "hold": {"target": id(0), "group": [id(0)], "since": since},
            "containers": {"round": round, "tracked": [container]},
        },
    });
    json!(serde_json::from_value::<StateFile>(state).unwrap())
}
