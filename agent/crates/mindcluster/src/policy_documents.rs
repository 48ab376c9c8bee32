//! The vendor's policy files. Each replaces its whole part of the policy, as it does there.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_hal::FaultCode;
use serde_json::Value as Json;

use super::fields::Fields;
use super::host_faults;
use super::switch_faults::Code;
use npu_agent_model::{FreeHours, Threshold, WindowHours};
use npu_agent_model::{DurationRule, FrequencyRule, HangRule, NETWORK_CODES, RepeatRule};
use npu_agent_model::{Level, Policy, Source};
use npu_agent_model::abridged;

type Reader = fn(&mut Fields, &mut Policy, &mut Vec<String>) -> Result<(), String>;

pub struct Document {
    pub name: &'static str,
    read: Reader,
}

pub const LEVELS: &str = "faultCode.json";
pub const RULES: &str = "faultCustomization.json";
pub const REPEAT_OFFENDERS: &str = "manually_separate_policy.conf";
pub const SWITCH_LEVELS: &str = "SwitchFaultCode.json";
pub const HOST_LEVELS: &str = "NodeDConfiguration.json";
pub const NIC_MAPPING: &str = "npu-nic-mapping.json";

pub const DOCUMENTS: [Document; 7] = [
    Document { name: LEVELS, read: levels },
    Document { name: RULES, read: rules },
    Document { name: REPEAT_OFFENDERS, read: repeat_offenders },
    Document { name: "hangDetectionConfig.json", read: hang_detection },
    Document { name: SWITCH_LEVELS, read: switch_levels },
    Document { name: HOST_LEVELS, read: host_levels },
    Document { name: NIC_MAPPING, read: nic_mapping },
];

impl Document {
    /// Returns the fields that mean nothing here. After an error, `policy` is fit for nothing.
    pub fn apply(&self, text: &str, policy: &mut Policy) -> Result<Vec<String>, String> {
        // A ConfigMap keeps the byte-order mark of the file that it was made from.
        let text = text.trim_start_matches('\u{feff}');
        let json: Json = match self.name.ends_with(".json") {
            true => serde_json::from_str(text).map_err(|error| error.to_string()),
            false => serde_saphyr::from_str(text)
                .map_err(|error| abridged(&error.without_snippet().to_string())),
        }?;
        if json.is_null() {
            return Err("the document is empty; remove it to use the defaults".to_owned());
        }
        let (mut fields, mut unknown) = (Fields::of_document(&json)?, Vec::new());
        (self.read)(&mut fields, policy, &mut unknown)?;
        unknown.extend(fields.unknown());
        Ok(unknown)
    }
}

fn levels(fields: &mut Fields, policy: &mut Policy, _: &mut Vec<String>) -> Result<(), String> {
    let mut levels = BTreeMap::<FaultCode, Level>::new();
    for (name, level) in
        Level::named().into_iter().filter(|(_, level)| *level != Level::ManuallySeparate)
    {
        let mut codes = fields.strings(&format!("{name}Codes"))?.unwrap_or_default();
        if !level.wants_reset() {
            let network = fields.strings(&format!("{name}NetworkCodes"))?.unwrap_or_default();
            codes.extend(network.into_iter().filter(|code| NETWORK_CODES.contains(code)));
        }
        for code in codes {
            levels.entry(code).and_modify(|known| *known = known.worse(level)).or_insert(level);
        }
    }
    if levels.is_empty() {
        return Err("no list such as SeparateNPUCodes has a code, so every fault would be unknown"
            .to_owned());
    }
    policy.levels = levels;
    Ok(())
}

fn rules(
    fields: &mut Fields,
    policy: &mut Policy,
    unknown: &mut Vec<String>,
) -> Result<(), String> {
    const NEVER: u64 = 1 << 32;
    // It has no effect in the vendor's plugin either.
    fields.object("GraceTolerance")?;
    let (frequency, duration) =
        (fields.objects("FaultFrequency")?, fields.objects("FaultDuration")?);
    if let (None, None, Some(other)) = (&frequency, &duration, fields.unknown().next()) {
        return Err(format!(
            "there is no FaultFrequency or FaultDuration, and {other:?} is unknown"
        ));
    }
    policy.frequency = each_rule(frequency, unknown, |rule, level| {
        let release = match rule.number("ReleaseTimeWindow", 0..=NEVER, 0)? {
            0 | NEVER if level == Level::ManuallySeparate => None,
            seconds @ 60..NEVER => Some(Duration::from_secs(seconds)),
            _ => {
                let why = "expected 60 to 4294967295 seconds; only ManuallySeparateNPU may have 0, for never";
                return rule.complain("ReleaseTimeWindow", why);
            }
        };
        let window = Duration::from_secs(rule.number("TimeWindow", 60..=864_000, 0)?);
        Ok(FrequencyRule {
            window,
            times: rule.number("Times", 1..=100, 0)? as usize,
            level,
            release,
        })
    })?;
    policy.duration = each_rule(duration, unknown, |rule, level| {
        if level == Level::ManuallySeparate {
            return rule.complain(
                "FaultHandling",
                "a duration rule takes any level but ManuallySeparateNPU",
            );
        }
        let timeout = Duration::from_secs(rule.number("FaultTimeout", 0..=600, 0)?);
        Ok(DurationRule {
            timeout,
            recover: Duration::from_secs(rule.number("RecoverTimeout", 0..=86_400, 0)?),
            level,
        })
    })?;
    Ok(())
}

/// For a code that is in several rules, the first one holds.
fn each_rule<T: Copy>(
    rules: Option<Vec<Fields>>,
    unknown: &mut Vec<String>,
    read: impl Fn(&mut Fields, Level) -> Result<T, String>,
) -> Result<BTreeMap<FaultCode, T>, String> {
    let mut by_code = BTreeMap::new();
    for mut fields in rules.into_iter().flatten() {
        let Some(codes) = fields.strings("EventId")? else {
            return fields.complain("EventId", "expected a list of codes");
        };
        let Some(level) = fields.value("FaultHandling")? else {
            return fields.complain("FaultHandling", "expected a level");
        };
        let rule = read(&mut fields, level)?;
        for code in codes {
            by_code.entry(code).or_insert(rule);
        }
        unknown.extend(fields.unknown());
    }
    Ok(by_code)
}

fn repeat_offenders(
    fields: &mut Fields,
    policy: &mut Policy,
    unknown: &mut Vec<String>,
) -> Result<(), String> {
    let (mut separate, mut release) = (fields.object("separate")?, fields.object("release")?);
    let default = RepeatRule::default();
    let rule = RepeatRule {
        window: separate.value("fault_window_hours")?.map_or(default.window, |WindowHours(it)| it),
        threshold: separate.value("fault_threshold")?.map_or(default.threshold, |Threshold(it)| it),
        release: release.value("fault_free_hours")?.map_or(default.release, |FreeHours(it)| it),
    };
    unknown.extend(separate.unknown().chain(release.unknown()));
    let enabled = fields.value("enabled")?;
    // Off clears every separation, which is too much to do for a slip of the hand.
    if let (None, Some(other)) = (enabled, fields.unknown().next()) {
        return Err(format!(
            "there is no `enabled`, which would mean off, and {other:?} is unknown"
        ));
    }
    policy.repeat = enabled.unwrap_or(false).then_some(rule);
    Ok(())
}

fn hang_detection(
    fields: &mut Fields,
    policy: &mut Policy,
    unknown: &mut Vec<String>,
) -> Result<(), String> {
    let mut detection = fields.object("HangDetection")?;
    let mut limits = detection.object("Threshold")?;
    let default = HangRule::default();
    let mut limit = |name, most, default: f64| {
        limits.number(name, 0..=most, default as u64).map(|it| it as f64)
    };
    let rule = HangRule {
        load_percent: limit("AICoreUtilization", 100, default.load_percent)?,
        memory_growth_percent: limit("HbmMemoryDelta", 100, default.memory_growth_percent)?,
        packets: limit("TrafficDelta", u32::MAX.into(), default.packets)?,
        cpu_seconds: limit("CPUTimeDelta", u32::MAX.into(), default.cpu_seconds)?,
        rounds: match limit("DetectDuration", 10_000, 0.0)? as u32 {
            0 => default.rounds,
            rounds => rounds,
        },
    };
    policy.hang = detection.value("Enabled")?.unwrap_or(false).then_some(rule);
    unknown.extend(detection.unknown().chain(limits.unknown()));
    Ok(())
}

fn switch_levels(
    fields: &mut Fields,
    policy: &mut Policy,
    _: &mut Vec<String>,
) -> Result<(), String> {
    let mut levels = None::<BTreeMap<String, Level>>;
    for (name, level) in [
        ("NotHandleFaultCodes", Level::NotHandle),
        ("SubHealthFaultCodes", Level::SubHealth),
        ("RestartRequestFaultCodes", Level::RestartRequest),
        ("PreSeparateFaultCodes", Level::PreSeparate),
        ("SeparateFaultCodes", Level::Separate),
        ("ResetFaultCodes", Level::Separate),
    ] {
        let Some(codes) = fields.strings::<Code>(name)? else { continue };
        let levels = levels.get_or_insert_default();
        for code in codes {
            let known = levels.entry(code.to_string()).or_insert(level);
            *known = known.worse(level);
        }
    }
    let levels = levels.ok_or("there is no list such as SeparateFaultCodes")?;
    policy.alarms.levels.insert(Source::Switch, levels);
    Ok(())
}

/// As with NodeD, a code may be in only one list.
fn host_levels(
    fields: &mut Fields,
    policy: &mut Policy,
    unknown: &mut Vec<String>,
) -> Result<(), String> {
    let (mut lists, mut levels) = (fields.object("FaultTypeCode")?, None::<BTreeMap<_, _>>);
    for (name, level) in [
        ("NotHandleFaultCodes", Level::NotHandle),
        ("PreSeparateFaultCodes", Level::PreSeparate),
        ("SeparateFaultCodes", Level::Separate),
    ] {
        let Some(codes) = lists.strings::<host_faults::Code>(name)? else { continue };
        let levels = levels.get_or_insert_default();
        for code in codes {
            if levels.insert(code.to_string(), level).is_some_and(|other| other != level) {
                return lists.complain(name, &format!("{code} is in another list too"));
            }
        }
    }
    let levels =
        levels.ok_or("there is no FaultTypeCode with a list such as SeparateFaultCodes")?;
    policy.alarms.levels.insert(Source::Host, levels);
    unknown.extend(lists.unknown());
    Ok(())
}

/// For a chip that is listed twice, the first entry holds.
fn nic_mapping(
    fields: &mut Fields,
    policy: &mut Policy,
    unknown: &mut Vec<String>,
) -> Result<(), String> {
    let Some(entries) = fields.objects("npuNics")? else {
        return fields.complain("npuNics", "expected a list");
    };
    policy.interfaces.clear();
    for mut entry in entries {
        let chip = entry.number("npuId", 0..=255, u64::MAX)? as u32;
        let Some(names) = entry.strings("nicNames")? else {
            return entry.complain("nicNames", "expected a list of interfaces");
        };
        policy.interfaces.entry(chip).or_insert(names);
        unknown.extend(entry.unknown());
    }
    Ok(())
}
