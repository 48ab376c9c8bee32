//! Fuzzes the state file. Whatever can be read from a file must let the core run, be shown, and be
//! stored again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use npu_agent_core::{Core, CoreConfig, Output};
use npu_agent_engine::clock::{self, Clock};
use npu_agent_engine::{Engine, NodeReader};
use npu_agent_fuzz::{json, run};
use npu_agent_mindcluster::{device_info, host_faults, node_info, switch_faults};
use npu_agent_model::{
    Action, Alarm, ContainerRef, Discovery, Extent, IdMapping, Input, KubeletId, Lease, LeaseItem,
    Level, Mode, Moment, Observation, OperatorEdit, Owner, Policy, Snapshot, Source, Timestamp,
    Uptime,
};
use npu_agent_state::{Clocks, Decoded, PersistedState, Salvaged, StateFile, VERSION};
use npu_agent_telemetry::metrics;
use npu_agent_telemetry::status::{Status, table};
use npu_hal::ascend::switches::SwitchFault;
use npu_hal::{
    BackendKind, Device, DeviceId, Error, ErrorKind, FaultCode, Group, Health, Partition,
    PhysicalId, Quantity, Sample, Severity,
};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::config::{Overrides, Settings};

const CHIPS: u32 = 4;
const MODES: [Mode; 4] =
    [Mode::Chips, Mode::SoftShares, Mode::Cores, Mode::Claims { partitions: true }];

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

struct Node {
    core: Core,
    now: Timestamp,
    state: PersistedState,
    reader: NodeReader,
}

impl Node {
    fn start(mode: Mode, state: PersistedState, at: Moment) -> Self {
        let settings = Settings::resolve(Overrides::default(), Overrides::default()).unwrap();
        let policy = Arc::new(Policy::default());
        let now = Timestamp { at, unix_ms: 1_800_000_000_000 };
        // The engine never runs. It only provides a reader, for `show` to put snapshots in.
        let (_, links) = Engine::new(
            settings.engine_config(),
            policy.clone(),
            PersistedState::default(),
            Clock::new(at),
        );
        let config = CoreConfig {
            timing: settings.timing(),
            mode,
            recovery: settings.recovery(),
            drivers: vec![BackendKind::Ascend],
        };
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

    fn after(&mut self, seconds: u64) -> Arc<Snapshot> {
        self.now.at = self.now.at + Duration::from_secs(seconds);
        let Output { snapshot, deadline, state, revision, .. } = self.core.advance(self.now);
        assert!(deadline > self.now.at, "time stands still, and the engine would spin");
        if let Some(state) = state {
            self.state = state;
        }
        self.core.handle(Input::Stored(Ok(revision)), self.now);
        snapshot
    }

    fn open_driver(&mut self, describe: bool) {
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
    fn lease(&mut self, pods: [&str; 2]) {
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
    fn inject_faults(&mut self) {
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
fn busy_state() -> Value {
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

/// Renders a snapshot in every format.
fn show(snapshot: Arc<Snapshot>, node: &Node) {
    let known_as = BTreeSet::from_iter(snapshot.chips.iter().map(|chip| &chip.kubelet_id));
    assert_eq!(known_as.len(), snapshot.chips.len(), "two chips have one id");
    for resource in snapshot.resources() {
        let ids = Vec::from_iter(snapshot.units(resource).map(|unit| unit.id));
        assert_eq!(BTreeSet::from_iter(&ids).len(), ids.len(), "kubelet is offered an id twice");
    }
    let vendors = npu_agent_mindcluster::view(&snapshot);
    assert!(
        vendors.chips.is_empty()
            || !device_info::render(&vendors, &Default::default(), 0).is_empty()
    );
    for alarms in vendors.alarms.values() {
        node_info::render(alarms, false);
    }

    let mut reader = node.reader.clone();
    reader.snapshot = watch::channel(snapshot).1;
    reader.clock = Clock::new(node.now.at - clock::uptime());
    let status = Status::gather(&reader);
    let table = table::render(&status);
    assert!(!table.contains(|c: char| c.is_control() && c != '\n'), "{table:?}");
    metrics::render(&reader);
}

fn read(text: &str) -> Option<Salvaged> {
    match StateFile::decode(text.as_bytes(), &Clocks::default()) {
        Decoded::Intact(read) => Some(read),
        Decoded::Newer { readable, .. } | Decoded::Damaged { readable, .. } => readable,
    }
}

/// Starts an agent on the state, and returns whether any of it could be read.
fn runs_on(text: &str, mode: Mode, rebooted: bool, described: bool) -> bool {
    let Some(Salvaged { mut file, .. }) = read(text) else { return false };
    let (boot_id, uptime_ms) = if rebooted { ("boot-1", 60_000) } else { ("boot-0", 2000) };
    let clocks = Clocks { boot_id: boot_id.into(), uptime_ms, unix_ms: 1 << 41 };
    let at = file.resume(&clocks);
    let mut node = Node::start(mode, file.state, at);
    node.after(0);
    // What was restored is shown even if the driver never opens.
    show(node.after(10), &node);
    // A chip that was silent must be healthy for a while before it is offered.
    for _ in 0..3 {
        node.open_driver(described);
        node.after(3);
    }
    node.lease(["a", "c"]);
    node.inject_faults();
    show(node.after(1), &node);
    node.after(61);
    node.after(200_000);

    let file = StateFile { moment: node.now.at, state: node.state, written: clocks, ..file };
    let again: StateFile = serde_json::from_slice(&serde_json::to_vec(&file).unwrap()).unwrap();
    assert_eq!((again.state, again.policy, again.moment), (file.state, file.policy, file.moment));
    true
}

#[test]
fn a_state_that_opens_runs_on_and_is_stored_again_unchanged() {
    let old = include_str!("../testdata/state-v1.json").parse().unwrap();
    let states = prop_oneof![5 => json(vec![busy_state()]), 1 => json(vec![old])];
    run(
        200,
        (states, select(&MODES), any::<[bool; 2]>()),
        |(text, mode, [rebooted, described])| runs_on(&text, mode, rebooted, described),
    );
}

#[test]
fn the_largest_time_and_counts_stop_nothing() {
    let (state, most) = (busy_state().to_string(), u64::from(u32::MAX));
    for (name, usual, largest, mode) in [
        ("moment", 2000, i64::MAX as u64, Mode::Chips),
        ("splittable_cores", 8, most, Mode::Cores),
        ("cores", 2, most, Mode::Cores),
        ("percent", 30, most, Mode::SoftShares),
        ("memory_mib", 100, u64::MAX, Mode::SoftShares),
        ("failed_readings", 1, most, Mode::Chips),
    ] {
        let field = |value| format!("\"{name}\":{value}");
        let text = state.replace(&field(usual), &field(largest));
        assert!(text != state && runs_on(&text, mode, false, false), "{name}");
    }
}

/// The pointer to every value below `pointer`.
fn pointers(value: &Value, pointer: &str) -> Vec<String> {
    let names: Vec<String> = match value {
        Value::Object(fields) => fields.keys().cloned().collect(),
        Value::Array(items) => (0..items.len()).map(|index| index.to_string()).collect(),
        _ => Vec::new(),
    };
    let mut found = Vec::new();
    for step in names.iter().map(|name| format!("/{}", name.replace('/', "~1"))) {
        found.push(format!("{pointer}{step}"));
        found.extend(pointers(value.pointer(&step).unwrap(), &format!("{pointer}{step}")));
    }
    found
}

#[test]
fn no_single_bad_value_costs_a_cordon_a_separation_or_another_chips_record() {
    let mut state = busy_state();
    // Chip 2 has the cordon and the separation. Fewer chips make the test quicker.
    state["memory"]["chips"].as_array_mut().unwrap().drain(..2);
    let whole = read(&state.to_string()).unwrap().file.state;
    let holds_them = |pointer: &str| {
        let chip = "/memory/chips/0";
        let places = [format!("{chip}/record/holds/adopted/"), format!("{chip}/device/id/")];
        places.iter().any(|place| place.starts_with(&format!("{pointer}/")))
    };
    for pointer in pointers(&state, "").into_iter().filter(|pointer| !holds_them(pointer)) {
        let mut changed = state.clone();
        *changed.pointer_mut(&pointer).unwrap() = json!(0.5);
        let Salvaged { file, dropped } = read(&changed.to_string()).expect(&pointer);
        let record = &file.state.chips[0].record;
        assert!(record.cordon.is_some() && record.is_separated(), "{pointer}");
        // An alarm's record may be any JSON.
        let is_free = pointer.contains("/alarm/record");
        assert_eq!(dropped.len(), usize::from(!is_free), "{pointer}: {dropped:?}");
        if !pointer.starts_with("/memory/chips/1") {
            assert_eq!(file.state.chips[1], whole.chips[1], "{pointer}");
        }
    }
}
