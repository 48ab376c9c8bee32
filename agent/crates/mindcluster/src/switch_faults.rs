//! An A3's switch faults: their codes, their default levels, and `SwitchInfoCfg`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use npu_hal::ascend::switches::{NO_FAULT_ID, NO_PORT, SwitchFault};
use serde::{Deserialize, Serialize};
use serde_json::json;

use npu_agent_model::Value;
use npu_agent_model::{Alarm, AlarmView, Level, Snapshot, Source};

const LINK_DOWN: u32 = 0x0852_0003;
/// A switch has this many ports to the next layer.
const UPLINKS: usize = 16;
/// Whatever its level, ClusterD can end a job for this code if it finds it in the map of levels.
const UPLINK_DOWN: Code = Code { alarm_id: LINK_DOWN, fault_id: None, peer: Peer::L2 };

/// Alarm id, fault id and meaning; then the levels with a CPU, an NPU, a switch or nothing as peer.
#[rustfmt::skip]
const KNOWN: [(u32, u32, &str, [Option<Level>; 4]); 15] = {
    const HARMLESS: Option<Level> = Some(Level::NotHandle);
    const SUB_HEALTH: Option<Level> = Some(Level::SubHealth);
    const RESTART: Option<Level> = Some(Level::RestartRequest);
    const SEPARATE: Option<Level> = Some(Level::Separate);
    [
        (LINK_DOWN, NO_FAULT_ID, "a port is down", [SEPARATE, SEPARATE, HARMLESS, None]),
        (0xF1_0509, 132_332, "a port has half of its lanes", [SUB_HEALTH, SUB_HEALTH, HARMLESS, None]),
        (0xF1_0509, 132_333, "a port has a quarter of its lanes", [SUB_HEALTH, SUB_HEALTH, HARMLESS, None]),
        (0xF1_FEF5, 155_912, "a port has a fault", [SEPARATE, SEPARATE, SEPARATE, None]),
        (0xF1_FEF5, 155_913, "a port has a fault", [HARMLESS; 4]),
        (0xF1_FEF5, 155_914, "a port has a fault", [SEPARATE, RESTART, HARMLESS, None]),
        (0xF1_FEF5, 155_915, "a port has a fault", [HARMLESS, HARMLESS, HARMLESS, None]),
        (0xF1_03B0, 155_649, "forwarding has failed", [None, None, None, SEPARATE]),
        (0xF1_03B0, 155_904, "forwarding has failed", [None, None, None, SEPARATE]),
        (0xF1_03B0, 155_907, "forwarding has failed", [None, None, None, SEPARATE]),
        (0xF1_03B6, 155_908, "forwarding has failed in part", [None, None, None, SUB_HEALTH]),
        (0xF1_03B6, 155_909, "forwarding has failed in part", [None, None, None, HARMLESS]),
        (0xF1_FF06, 132_134, "a forwarding module has failed", [None, None, None, SUB_HEALTH]),
        (0xF1_FF06, 155_910, "a forwarding module has failed", [None, None, None, SUB_HEALTH]),
        (0xF1_FF06, 155_911, "a forwarding module has failed", [None, None, None, SUB_HEALTH]),
    ]
};

/// What is at the other end of a port, in the order of the library's numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Peer {
    Cpu,
    Npu,
    L2,
    None,
}

const PEERS: [(&str, Peer); 4] =
    [("cpu", Peer::Cpu), ("npu", Peer::Npu), ("L2", Peer::L2), ("na", Peer::None)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Code {
    pub alarm_id: u32,
    pub fault_id: Option<u32>,
    pub peer: Peer,
}

impl Code {
    fn new(alarm_id: u32, fault_id: u32, peer: Peer) -> Self {
        Self { alarm_id, fault_id: (fault_id != NO_FAULT_ID).then_some(fault_id), peer }
    }

    fn of(fault: &SwitchFault) -> Self {
        let peer = PEERS.get(usize::from(fault.peer_kind)).filter(|_| fault.port != NO_PORT);
        Self::new(fault.alarm_id, fault.fault_id, peer.map_or(Peer::None, |(_, peer)| *peer))
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fault_id = self.fault_id.map_or("na".to_owned(), |id| id.to_string());
        write!(f, "[{:#010x},{fault_id},{},na]", self.alarm_id, PEERS[self.peer as usize].0)
    }
}

impl Value for Code {
    fn parse(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        let inner = lower.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(&lower);
        let read = || {
            let parts: Vec<_> = inner.split(',').map(str::trim).collect();
            let [alarm_id, fault_id, peer, "na"] = parts[..] else { return None };
            Some(Self::new(
                u32::from_str_radix(alarm_id.strip_prefix("0x").unwrap_or(alarm_id), 16).ok()?,
                if matches!(fault_id, "" | "na") { NO_FAULT_ID } else { fault_id.parse().ok()? },
                PEERS.iter().find(|(name, _)| name.eq_ignore_ascii_case(peer))?.1,
            ))
        };
        read().ok_or_else(|| {
            format!(
                "{text:?} is not a switch fault code: expected an alarm id, a fault id or na, \
                 one of cpu, npu, L2 and na, and then na, such as [0x00f1fef5,155912,npu,na]"
            )
        })
    }
}

pub fn default_levels() -> BTreeMap<String, Level> {
    let by_peer = KNOWN.into_iter().flat_map(|(alarm_id, fault_id, _, levels)| {
        let code = move |peer| Code::new(alarm_id, fault_id, peer).to_string();
        PEERS
            .into_iter()
            .zip(levels)
            .filter_map(move |((_, peer), level)| Some((code(peer), level?)))
    });
    by_peer.collect()
}

/// An item of `FaultCode`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Record {
    event_type: u32,
    assembled_fault_code: String,
    peer_port_device: u16,
    peer_port_id: u16,
    switch_chip_id: u16,
    switch_port_id: u16,
    severity: u8,
    assertion: u8,
    alarm_raised_time: u64,
}

fn alarm(fault: &SwitchFault) -> Alarm {
    let (code, SwitchFault { switch, port, .. }) = (Code::of(fault), *fault);
    let known = KNOWN.iter().find(|it| (it.0, it.1) == (fault.alarm_id, fault.fault_id));
    Alarm {
        code: code.to_string(),
        place: match port {
            NO_PORT => format!("switch {switch}"),
            _ => format!("switch {switch} port {port}"),
        },
        meaning: known.map_or("no description is known", |it| it.2).to_owned(),
        level: Level::NotHandle,
        record: json!(Record {
            event_type: fault.alarm_id,
            assembled_fault_code: code.to_string(),
            peer_port_device: fault.peer_kind,
            peer_port_id: fault.peer_id,
            switch_chip_id: switch,
            switch_port_id: port,
            severity: fault.severity,
            assertion: fault.assertion,
            // Go reads it as signed, and ClusterD would drop the whole report.
            alarm_raised_time: fault.raised_unix_ms.min(i64::MAX as u64),
        }),
    }
}

/// One for each fault, and one for each switch that has a fault on every uplink.
pub fn alarms(faults: &[SwitchFault]) -> Vec<Alarm> {
    let mut uplinks = BTreeMap::<_, BTreeSet<_>>::new();
    for fault in faults.iter().filter(|it| Code::of(it).peer == Peer::L2) {
        uplinks.entry(fault.switch).or_default().insert(fault.port);
    }
    let cut_off = uplinks.iter().filter(|(_, ports)| ports.len() >= UPLINKS);
    let cut_off = cut_off.map(|(switch, _)| Alarm {
        code: "all-uplinks".to_owned(),
        place: format!("switch {switch}"),
        meaning: "every port to the next layer has a fault".to_owned(),
        level: Level::Separate,
        record: json!(null),
    });
    faults.iter().map(alarm).chain(cut_off).collect()
}

/// The level's name and the node's status. A job may ask to be ended on a `SubHealthy` node.
fn published(view: &AlarmView) -> (&'static str, &'static str) {
    match view.level {
        Level::SubHealth if view.may_evict => ("SubHealthFault", "SubHealthy"),
        Level::NotHandle | Level::SubHealth => ("NotHandle", "Healthy"),
        Level::PreSeparate => ("PreSeparate", "PreSeparate"),
        Level::RestartRequest => ("RestartRequest", "UnHealthy"),
        _ => ("Separate", "UnHealthy"),
    }
}

pub fn render(snapshot: &Snapshot, update_time: i64) -> String {
    let Some(reader) = snapshot.alarms.get(&Source::Switch) else {
        // As the vendor writes it where it cannot read the switches.
        return r#"{"FaultCode":null,"FaultLevel":"","UpdateTime":0,"NodeStatus":"","FaultTimeAndLevelMap":null}"#.to_owned();
    };
    let (mut records, mut levels) = (Vec::new(), BTreeMap::new());
    for view in reader.iter().filter(|it| it.listed.is_some()) {
        let Ok(mut record) = Record::deserialize(&view.alarm.record) else { continue };
        if record.alarm_raised_time == 0 {
            record.alarm_raised_time = view.since.unix_ms;
        }
        let (code, time) = (&view.alarm.code, record.alarm_raised_time);
        if view.may_evict || *code != UPLINK_DOWN.to_string() {
            let key = format!("{code}_{}_{}", record.switch_chip_id, record.switch_port_id);
            levels.insert(key, json!({"fault_time": time, "fault_level": published(view).0}));
        }
        records.extend(serde_json::to_string(&record));
    }
    let (level, status) = reader.first().map_or(("", "Healthy"), published);
    let report = json!({
        "FaultCode": records,
        "FaultLevel": level,
        "UpdateTime": update_time,
        "NodeStatus": status,
        "FaultTimeAndLevelMap": levels,
    });
    report.to_string()
}

#[cfg(test)]
mod tests {
    use npu_hal::ascend::abi::Plain;

    use super::*;
    use npu_agent_model::{Timestamp, EndCondition};

    #[test]
    fn a_code_reads_the_same_however_it_is_typed() {
        for text in ["[0x08520003,na,L2,na]", "[0X8520003, NA, l2, NA]", "8520003,,L2,na"] {
            assert_eq!(Code::parse(text).unwrap().to_string(), "[0x08520003,na,L2,na]");
        }
        for text in ["", "[]", "[0x1,na,L2]", "[0x1,na,gpu,na]", "[0x1,0x2,L2,na]", "[0x1,2,L2,na"]
        {
            assert!(Code::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_fault_of_a_whole_switch_has_no_peer() {
        let fault = SwitchFault { alarm_id: 0xF1_03B0, fault_id: 155_907, ..Plain::zeroed() };
        assert_eq!(alarm(&fault).code, "[0x00f103b0,155907,cpu,na]");
        let whole = alarm(&SwitchFault { port: NO_PORT, ..fault });
        assert_eq!((&*whole.code, &*whole.place), ("[0x00f103b0,155907,na,na]", "switch 0"));
        assert_eq!(default_levels()[&whole.code], Level::Separate);
    }

    #[test]
    fn only_sixteen_uplinks_of_one_switch_cut_it_off() {
        let cut_off = |place: fn(u16) -> (u16, u16)| {
            let fault =
                |(switch, port)| SwitchFault { peer_kind: 2, switch, port, ..Plain::zeroed() };
            let faults: Vec<_> = (0..16).map(place).map(fault).collect();
            alarms(&faults).iter().any(|it| it.level == Level::Separate)
        };
        assert!(cut_off(|number| (3, number)));
        assert!(!cut_off(|number| (3, number % 15)));
        assert!(!cut_off(|number| (number % 2, number)));
    }

    /// With one known fault at this level, and an unknown one.
    fn report(code: &str, level: Level, may_evict: bool) -> serde_json::Value {
        let view = |code, level| {
            let Code { alarm_id, fault_id, peer } = Code::parse(code).unwrap();
            let fault_id = fault_id.unwrap_or(NO_FAULT_ID);
            let fault =
                SwitchFault { alarm_id, fault_id, peer_kind: peer as u16, ..Plain::zeroed() };
            let (listed, since) =
                (default_levels().get(code).copied(), Timestamp { unix_ms: 7, ..Timestamp::default() });
            AlarmView {
                alarm: alarm(&fault),
                level,
                listed,
                may_evict,
                since,
                end_condition: EndCondition::Clears,
            }
        };
        let reader = vec![view(code, level), view("[0x1,1,cpu,na]", Level::NotHandle)];
        let snapshot = Snapshot { alarms: [(Source::Switch, reader)].into(), ..Snapshot::default() };
        serde_json::from_str(&render(&snapshot, 1)).unwrap()
    }

    #[test]
    fn what_can_end_a_job_is_published_only_with_eviction() {
        let code = "[0x08520003,na,npu,na]";
        for (level, may_evict, expected) in [
            (Level::Separate, true, ["Separate", "UnHealthy"]),
            (Level::RestartRequest, true, ["RestartRequest", "UnHealthy"]),
            (Level::SubHealth, true, ["SubHealthFault", "SubHealthy"]),
            (Level::SubHealth, false, ["NotHandle", "Healthy"]),
        ] {
            let report = report(code, level, may_evict);
            assert_eq!([&report["FaultLevel"], &report["NodeStatus"]], expected);
            let entry = json!({"fault_time": 7, "fault_level": expected[0]});
            assert_eq!(report["FaultTimeAndLevelMap"], json!({format!("{code}_0_0"): entry}));
        }
        for may_evict in [false, true] {
            let report = report("[0x08520003,na,L2,na]", Level::NotHandle, may_evict);
            assert_eq!(report["FaultCode"].as_array().unwrap().len(), 1);
            assert_eq!(report["FaultTimeAndLevelMap"] != json!({}), may_evict);
        }
    }
}
