//! The BMC's alarms as NodeD knows them: their codes, parts and default levels.

use std::collections::BTreeMap;
use std::fmt;

use npu_agent_model::{Alarm, Level, Value};
use npu_hal::{FaultCode, bmc};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::host_meanings::MEANINGS;

/// The node label with which an administrator turns off NodeD's monitoring of the host.
pub const ENABLE_LABEL: &str = "nodeDEnable";

#[rustfmt::skip]
const HARMLESS: [u32; 7] = [
    0x0100_000D, 0x0300_0009, 0x0300_000D, 0x0300_0011, 0x0300_0013, 0x2900_0001, 0x2900_002F,
];
#[rustfmt::skip]
const PRE_SEPARATE: [u32; 51] = [
    0x0000_0003, 0x0000_001D, 0x0000_001F, 0x0000_0021, 0x0000_0099, 0x0000_00D3, 0x0100_0017,
    0x0100_0057, 0x0100_0059, 0x0200_0007, 0x0200_0009, 0x0200_000B, 0x0200_0013, 0x0200_0017,
    0x0200_001F, 0x0200_0027, 0x0200_0029, 0x0200_002B, 0x0200_002D, 0x0500_000D, 0x0600_0025,
    0x0800_0001, 0x0800_0003, 0x0800_0045, 0x0800_004B, 0x0800_005D, 0x0800_006F, 0x0800_0095,
    0x0800_00C9, 0x0800_00CF, 0x0800_00D5, 0x0800_00D7, 0x0800_00DB, 0x0800_00DF, 0x0800_00E7,
    0x0800_00EB, 0x0800_00ED, 0x0800_00F3, 0x0D00_0001, 0x0D00_0003, 0x0F00_0011, 0x1200_00CD,
    0x2400_0007, 0x2400_000D, 0x2400_000F, 0x2400_0011, 0x2800_001F, 0x2800_0053, 0x2C00_0081,
    0x6200_0006, 0x6200_000C,
];
const SEPARATE: [u32; 1] = [0x2C00_0031];

/// The names of the kinds of part, indexed by the BMC's number for each.
#[rustfmt::skip]
const PARTS: [&str; 0x5E] = [
    "CPU", "Memory", "Disk", "PSU", "Fan", "Disk BP", "RAID Card", "UNKNOWN", "PCIe Card", "AMC",
    "HBA", "Mezz Card", "UNKNOWN", "NIC", "Memory Board", "PCIe Riser", "Mainboard", "LCD",
    "Chassis", "NCM", "Switch Module", "Storage Board", "Chassis BP", "HMM/CMC", "Fan BP", "PSU BP",
    "BMC", "MMC/MM", "Twin Node Backplane", "Base Plane", "Fabric Plane", "Switch Mezz", "LED",
    "SD Card", "Security Module", "I/O Board", "CPU Board", "RMC", "PCIe Adapter", "PCH", "Cable",
    "Port", "LSW", "PHY", "System", "M.2 Transfer Card", "LED Board", "LPM", "PIC Card", "Button",
    "Expander", "CPI", "ACM", "CIM", "PFM", "KPAR", "JC", "SCM", "Minisas HD channel",
    "SATA DOM channel", "GE channel", "XGE channel", "PCIe Switch", "Interface Device", "xPU Board",
    "Disk BaseBoard", "VGA Intf Card", "Pass-Through Card", "Logical Driver", "PCIe Retimer",
    "PCIe Repeater", "SAS", "Memory Channel", "BMA", "LOM", "Signal Adapter Board",
    "Horizontal Connection Board", "Node", "Asset Locate Board", "Unit", "RMM", "Rack", "BBU",
    "OCP Card", "Leakage Detection Card", "MESH Card", "NPU", "CIC Card", "Expansion Module",
    "Fan Module", "AR Card", "Converge Board", "SoC Board", "ExpBoard",
];
const PARTS_FROM_C0: [&str; 5] = ["BCU", "EXU", "SEU", "IEU", "CLU"];

/// A BMC's alarm code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Code(pub u32);

impl Code {
    pub fn meaning(self) -> Option<&'static str> {
        MEANINGS.iter().find(|(code, _)| *code == self.0).map(|(_, meaning)| *meaning)
    }

    /// The kind of part that the alarm is about, which is the code's first byte.
    pub fn part(self) -> Option<&'static str> {
        part_name(self.0.to_be_bytes()[0]).filter(|name| *name != "UNKNOWN")
    }
}

fn part_name(kind: u8) -> Option<&'static str> {
    match usize::from(kind) {
        index @ 0xC0.. => PARTS_FROM_C0.get(index - 0xC0).copied(),
        index => PARTS.get(index).copied(),
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08X}", self.0)
    }
}

impl Value for Code {
    fn parse(text: &str) -> Result<Self, String> {
        let code = text.parse::<FaultCode>().ok().and_then(|code| code.0.try_into().ok());
        code.map(Self).ok_or_else(|| {
            format!("{text:?} is not a BMC's alarm code: expected 8 hex digits, such as 2C000031")
        })
    }
}

/// The part of the host that an alarm is about. It is stored as the alarm's `record`.
#[derive(Serialize, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Part {
    pub kind: String,
    pub number: u8,
}

pub fn default_levels() -> BTreeMap<String, Level> {
    let lists: [(&[u32], _); 3] = [
        (&HARMLESS, Level::NotHandle),
        (&PRE_SEPARATE, Level::PreSeparate),
        (&SEPARATE, Level::Separate),
    ];
    let mut levels = BTreeMap::new();
    for (codes, level) in lists {
        for code in codes {
            levels.insert(Code(*code).to_string(), level);
        }
    }
    levels
}

pub fn alarm(alarm: &bmc::Alarm) -> Alarm {
    let kind = part_name(alarm.part).unwrap_or("UNKNOWN");
    let part = Part { kind: kind.to_owned(), number: alarm.number };
    Alarm {
        code: Code(alarm.code).to_string(),
        place: format!("{} {}", part.kind, part.number),
        meaning: format!("the BMC has an alarm of severity {}", alarm.severity),
        level: Level::NotHandle,
        record: json!(part),
    }
}
