//! An A3's switch faults: their codes, their default levels, and `SwitchInfoCfg`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use npu_agent_model::{Alarm, AlarmView, Level, Snapshot, Source, Value};
use npu_hal::ascend::switches::{NO_FAULT_ID, NO_PORT, SwitchFault};
use serde::{Deserialize, Serialize};
use serde_json::json;
use strum::{Display, EnumString, FromRepr, VariantArray};

/// The code of the alarm for a switch that has a fault on every uplink.
pub const ALL_UPLINKS: &str = "all-uplinks";
/// The level of that alarm.
pub const CUT_OFF_LEVEL: Level = Level::Separate;
const NO_MEANING: &str = "no description is known";
const LINK_DOWN: u32 = 0x0852_0003;
/// The number of ports from a switch to the next layer of switches.
const UPLINKS: usize = 16;
/// ClusterD can end a job when it finds this code in `FaultTimeAndLevelMap`, whatever its level.
const UPLINK_DOWN: Code = Code { alarm_id: LINK_DOWN, fault_id: None, peer: Peer::L2 };

/// Each row has an alarm id, a fault id, their meaning, and the default level for each [`Peer`].
#[rustfmt::skip]
const KNOWN_FAULTS: [(u32, u32, &str, [Option<Level>; 4]); 15] = {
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

/// What is at the other end of a port, in the order of the switch library's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Display, EnumString, FromRepr, VariantArray)]
#[strum(ascii_case_insensitive)]
pub enum Peer {
    #[strum(serialize = "cpu")]
    Cpu,
    #[strum(serialize = "npu")]
    Npu,
    /// A switch of the next layer.
    L2,
    #[strum(serialize = "na")]
    None,
}

/// A switch fault's code, written like `[0x00f1fef5,155912,npu,na]`.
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
        let peer = match fault.port {
            NO_PORT => Peer::None,
            _ => Peer::from_repr(fault.peer_kind.into()).unwrap_or(Peer::None),
        };
        Self::new(fault.alarm_id, fault.fault_id, peer)
    }

    fn meaning(self) -> &'static str {
        let id = (self.alarm_id, self.fault_id.unwrap_or(NO_FAULT_ID));
        let known =
            KNOWN_FAULTS.iter().find(|(alarm_id, fault_id, ..)| (*alarm_id, *fault_id) == id);
        known.map_or(NO_MEANING, |(_, _, meaning, _)| meaning)
    }

    fn from_text(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let in_brackets = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let fields: Vec<_> = in_brackets.unwrap_or(&text).split(',').map(str::trim).collect();
        let [alarm_id, fault_id, peer, "na"] = fields[..] else { return None };
        let alarm_id = alarm_id.strip_prefix("0x").unwrap_or(alarm_id);
        let fault_id = match fault_id {
            "" | "na" => NO_FAULT_ID,
            number => number.parse().ok()?,
        };
        Some(Self::new(u32::from_str_radix(alarm_id, 16).ok()?, fault_id, peer.parse().ok()?))
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fault_id = self.fault_id.map_or("na".to_owned(), |id| id.to_string());
        write!(f, "[{:#010x},{fault_id},{},na]", self.alarm_id, self.peer)
    }
}

impl Value for Code {
    fn parse(text: &str) -> Result<Self, String> {
        Self::from_text(text).ok_or_else(|| {
            format!(
                "{text:?} is not a switch fault code: expected an alarm id, a fault id or na, \
                 one of cpu, npu, L2 and na, and then na, such as [0x00f1fef5,155912,npu,na]"
            )
        })
    }
}

/// The meaning of an alarm's code.
pub fn meaning(code: &str) -> &'static str {
    match code {
        ALL_UPLINKS => "every port to the next layer has a fault",
        _ => Code::from_text(code).map_or(NO_MEANING, Code::meaning),
    }
}

pub fn default_levels() -> BTreeMap<String, Level> {
    let mut levels = BTreeMap::new();
    for (alarm_id, fault_id, _, level_by_peer) in KNOWN_FAULTS {
        for (peer, level) in Peer::VARIANTS.iter().zip(level_by_peer) {
            if let Some(level) = level {
                levels.insert(Code::new(alarm_id, fault_id, *peer).to_string(), level);
            }
        }
    }
    levels
}

/// An item of the report's `FaultCode` list. It is stored as the alarm's `record`.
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
    let code = Code::of(fault);
    let SwitchFault { switch, port, .. } = *fault;
    Alarm {
        code: code.to_string(),
        place: match port {
            NO_PORT => format!("switch {switch}"),
            _ => format!("switch {switch} port {port}"),
        },
        meaning: code.meaning().to_owned(),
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
            // ClusterD reads this as signed, and would drop the whole report if it overflowed.
            alarm_raised_time: fault.raised_unix_ms.min(i64::MAX as u64),
        }),
    }
}

/// An alarm for each fault, and one for each switch that has a fault on every uplink.
pub fn alarms(faults: &[SwitchFault]) -> Vec<Alarm> {
    let mut faulty_uplinks = BTreeMap::<_, BTreeSet<_>>::new();
    for fault in faults.iter().filter(|fault| Code::of(fault).peer == Peer::L2) {
        faulty_uplinks.entry(fault.switch).or_default().insert(fault.port);
    }
    let cut_off = faulty_uplinks.iter().filter(|(_, ports)| ports.len() >= UPLINKS);
    let cut_off = cut_off.map(|(switch, _)| Alarm {
        code: ALL_UPLINKS.to_owned(),
        place: format!("switch {switch}"),
        meaning: meaning(ALL_UPLINKS).to_owned(),
        level: CUT_OFF_LEVEL,
        record: json!(null),
    });
    faults.iter().map(alarm).chain(cut_off).collect()
}

/// The level's name and the node's status. A job can ask to be ended when its node is `SubHealthy`,
/// so that status is published only for an alarm that may evict.
fn level_and_status(view: &AlarmView) -> (&'static str, &'static str) {
    match view.level {
        Level::SubHealth if view.may_evict => ("SubHealthFault", "SubHealthy"),
        Level::NotHandle | Level::SubHealth => ("NotHandle", "Healthy"),
        Level::PreSeparate => ("PreSeparate", "PreSeparate"),
        Level::RestartRequest => ("RestartRequest", "UnHealthy"),
        _ => ("Separate", "UnHealthy"),
    }
}

/// The value of `SwitchInfoCfg`.
pub fn render(snapshot: &Snapshot, update_time: i64) -> String {
    let Some(views) = snapshot.alarms.get(&Source::Switch) else {
        // This is what the vendor's plugin writes when it cannot read the switches.
        return r#"{"FaultCode":null,"FaultLevel":"","UpdateTime":0,"NodeStatus":"","FaultTimeAndLevelMap":null}"#.to_owned();
    };
    let mut records = Vec::new();
    let mut levels = BTreeMap::new();
    for view in views.iter().filter(|view| view.listed.is_some()) {
        let Ok(mut record) = Record::deserialize(&view.alarm.record) else { continue };
        if record.alarm_raised_time == 0 {
            record.alarm_raised_time = view.since.unix_ms;
        }
        let code = &view.alarm.code;
        if view.may_evict || *code != UPLINK_DOWN.to_string() {
            let key = format!("{code}_{}_{}", record.switch_chip_id, record.switch_port_id);
            let (level, _) = level_and_status(view);
            let entry = json!({"fault_time": record.alarm_raised_time, "fault_level": level});
            levels.insert(key, entry);
        }
        if let Ok(text) = serde_json::to_string(&record) {
            records.push(text);
        }
    }
    let (level, status) = views.first().map_or(("", "Healthy"), level_and_status);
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
    use npu_agent_model::{EndCondition, Timestamp};
    use npu_hal::ascend::abi::Plain;

    use super::*;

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
            alarms(&faults).iter().any(|alarm| alarm.level == Level::Separate)
        };
        assert!(cut_off(|number| (3, number)));
        assert!(!cut_off(|number| (3, number % 15)));
        assert!(!cut_off(|number| (number % 2, number)));
    }

    /// The report for one known fault at this level, and one unknown fault.
    fn report(code: &str, level: Level, may_evict: bool) -> serde_json::Value {
        let view = |code, level| {
            let Code { alarm_id, fault_id, peer } = Code::parse(code).unwrap();
            let fault_id = fault_id.unwrap_or(NO_FAULT_ID);
            let fault =
                SwitchFault { alarm_id, fault_id, peer_kind: peer as u16, ..Plain::zeroed() };
            let listed = default_levels().get(code).copied();
            let since = Timestamp { unix_ms: 7, ..Timestamp::default() };
            AlarmView {
                alarm: alarm(&fault),
                level,
                listed,
                may_evict,
                since,
                end_condition: EndCondition::Clears,
            }
        };
        let views = vec![view(code, level), view("[0x1,1,cpu,na]", Level::NotHandle)];
        let snapshot = Snapshot { alarms: [(Source::Switch, views)].into(), ..Snapshot::default() };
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
