//! A core with four chips.

use std::sync::Arc;
use std::time::Duration;

use npu_agent_core::{Core, CoreConfig, Output};
use npu_agent_engine::clock::Clock;
use npu_agent_engine::{Engine, EngineConfig, NodeReader};
use npu_agent_model::{
    Action, ContainerRef, Discovery, Extent, Input, KubeletId, Lease, LeaseItem, Mode, Moment,
    Observation, Owner, Policy, Program, Recovery, Snapshot, Timestamp, Timing, Uptime,
};
use npu_agent_state::PersistedState;
use npu_hal::{
    BackendKind, Device, DeviceId, Error, ErrorKind, FaultCode, Group, Health, PhysicalId,
    Quantity, Sample, Severity,
};
use serde_json::json;

const CHIPS: u32 = 4;

pub fn id(chip: u32) -> DeviceId {
    DeviceId(format!("Ascend910-{chip}"))
}

pub fn device(chip: u32) -> Device {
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

pub fn holder(pod: &str) -> ContainerRef {
    ContainerRef { namespace: "default".into(), pod: pod.into(), container: "main".into() }
}

pub struct Node {
    pub core: Core,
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
                timing: Timing::USUAL,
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
        let config = CoreConfig { timing: Timing::USUAL, mode, recovery, drivers };
        let core = Core::new(config, policy, state.clone(), now);
        Self { core, now, state, reader: links.reader }
    }

    /// The sample counts as measured now.
    fn sample(&mut self, chip: u32, group: Group, sample: Sample) {
        let measured = Uptime(self.now.at.since(Moment::default()));
        self.observe(Observation::Sample(id(chip), group, sample, measured));
    }

    pub fn observe(&mut self, observation: Observation) {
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
