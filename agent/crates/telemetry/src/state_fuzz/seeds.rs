//! The valid states from which fuzzing starts.

use std::collections::BTreeMap;

use npu_agent_mindcluster::{host_faults, switch_faults};
use npu_agent_model::{
    Action, Alarm, IdMapping, Input, KubeletId, Level, Mode, Moment, Observation, OperatorEdit,
    Source,
};
use npu_agent_state::{Clocks, PersistedState, StateFile, VERSION};
use npu_hal::ascend::switches::SwitchFault;
use npu_hal::{FaultCode, Partition};
use serde_json::{Value, json};

use super::node::{Node, device, holder, id};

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
