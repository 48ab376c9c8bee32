//! The vendor's policy files. As in the vendor's software, each replaces its whole part of the policy.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_agent_model::{
    DurationRule, FreeHours, FrequencyRule, HangRule, Level, NETWORK_CODES, Policy, RepeatRule,
    Source, Threshold, WindowHours, abridged,
};
use npu_hal::FaultCode;
use serde_json::Value as Json;

use crate::document_error::DocumentError;
use crate::fields::Fields;
use crate::{host_faults, switch_faults};

/// Reads a document's fields into the policy, and adds the unknown fields of nested objects to the
/// list.
type Reader = fn(&mut Fields, &mut Policy, &mut Vec<String>) -> Result<(), DocumentError>;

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
    Document { name: LEVELS, read: read_levels },
    Document { name: RULES, read: read_rules },
    Document { name: REPEAT_OFFENDERS, read: read_repeat_offenders },
    Document { name: "hangDetectionConfig.json", read: read_hang_detection },
    Document { name: SWITCH_LEVELS, read: read_switch_levels },
    Document { name: HOST_LEVELS, read: read_host_levels },
    Document { name: NIC_MAPPING, read: read_nic_mapping },
];

impl Document {
    /// Reads the document into `policy`, and returns the paths of its unknown fields. After an error,
    /// `policy` may be partly changed and must be discarded.
    pub fn apply(&self, text: &str, policy: &mut Policy) -> Result<Vec<String>, DocumentError> {
        // A ConfigMap keeps the byte-order mark of the file that it was made from.
        let json = self.parse(text.trim_start_matches('\u{feff}'))?;
        if json.is_null() {
            return Err(DocumentError::Empty);
        }
        let mut fields = Fields::of_document(&json)?;
        let mut unknown = Vec::new();
        (self.read)(&mut fields, policy, &mut unknown)?;
        unknown.extend(fields.unknown());
        Ok(unknown)
    }

    fn parse(&self, text: &str) -> Result<Json, DocumentError> {
        if self.name.ends_with(".json") {
            serde_json::from_str(text).map_err(|error| DocumentError::Syntax(error.to_string()))
        } else {
            serde_saphyr::from_str(text).map_err(|error| {
                DocumentError::Syntax(abridged(&error.without_snippet().to_string()))
            })
        }
    }
}

/// A code that is in several lists gets the worst of their levels.
fn read_levels(
    fields: &mut Fields,
    policy: &mut Policy,
    _: &mut Vec<String>,
) -> Result<(), DocumentError> {
    let mut levels = BTreeMap::<FaultCode, Level>::new();
    for (name, level) in Level::named() {
        if level == Level::ManuallySeparate {
            continue;
        }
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
        return Err(DocumentError::NoChipCodes);
    }
    policy.levels = levels;
    Ok(())
}

fn read_rules(
    fields: &mut Fields,
    policy: &mut Policy,
    unknown: &mut Vec<String>,
) -> Result<(), DocumentError> {
    // This is read only so that it does not count as unknown. It has no effect in the vendor's
    // plugin either.
    fields.object("GraceTolerance")?;
    let frequency = fields.objects("FaultFrequency")?;
    let duration = fields.objects("FaultDuration")?;
    if frequency.is_none()
        && duration.is_none()
        && let Some(unknown) = fields.unknown().next()
    {
        return Err(DocumentError::NoRules { unknown });
    }
    policy.frequency = rules_by_code(frequency, unknown, frequency_rule)?;
    policy.duration = rules_by_code(duration, unknown, duration_rule)?;
    Ok(())
}

fn frequency_rule(fields: &mut Fields, level: Level) -> Result<FrequencyRule, DocumentError> {
    const NEVER: u64 = 1 << 32;
    let release = match fields.number("ReleaseTimeWindow", 0..=NEVER, 0)? {
        0 | NEVER if level == Level::ManuallySeparate => None,
        seconds @ 60..NEVER => Some(Duration::from_secs(seconds)),
        _ => {
            let why =
                "expected 60 to 4294967295 seconds; only ManuallySeparateNPU may have 0, for never";
            return Err(fields.invalid("ReleaseTimeWindow", why));
        }
    };
    let window = Duration::from_secs(fields.number("TimeWindow", 60..=864_000, 0)?);
    let times = fields.number("Times", 1..=100, 0)? as usize;
    Ok(FrequencyRule { window, times, level, release })
}

fn duration_rule(fields: &mut Fields, level: Level) -> Result<DurationRule, DocumentError> {
    if level == Level::ManuallySeparate {
        let why = "a duration rule takes any level but ManuallySeparateNPU";
        return Err(fields.invalid("FaultHandling", why));
    }
    let timeout = Duration::from_secs(fields.number("FaultTimeout", 0..=600, 0)?);
    let recover = Duration::from_secs(fields.number("RecoverTimeout", 0..=86_400, 0)?);
    Ok(DurationRule { timeout, recover, level })
}

/// For a code that is in several rules, the first rule applies.
fn rules_by_code<T: Copy>(
    rules: Option<Vec<Fields>>,
    unknown: &mut Vec<String>,
    read: impl Fn(&mut Fields, Level) -> Result<T, DocumentError>,
) -> Result<BTreeMap<FaultCode, T>, DocumentError> {
    let mut by_code = BTreeMap::new();
    for mut fields in rules.into_iter().flatten() {
        let Some(codes) = fields.strings("EventId")? else {
            return Err(fields.invalid("EventId", "expected a list of codes"));
        };
        let Some(level) = fields.value("FaultHandling")? else {
            return Err(fields.invalid("FaultHandling", "expected a level"));
        };
        let rule = read(&mut fields, level)?;
        for code in codes {
            by_code.entry(code).or_insert(rule);
        }
        unknown.extend(fields.unknown());
    }
    Ok(by_code)
}

fn read_repeat_offenders(
    fields: &mut Fields,
    policy: &mut Policy,
    unknown: &mut Vec<String>,
) -> Result<(), DocumentError> {
    let mut separate = fields.object("separate")?;
    let mut release = fields.object("release")?;
    let mut rule = RepeatRule::default();
    if let Some(WindowHours(window)) = separate.value("fault_window_hours")? {
        rule.window = window;
    }
    if let Some(Threshold(threshold)) = separate.value("fault_threshold")? {
        rule.threshold = threshold;
    }
    if let Some(FreeHours(after)) = release.value("fault_free_hours")? {
        rule.release = after;
    }
    unknown.extend(separate.unknown().chain(release.unknown()));
    let enabled = fields.value("enabled")?;
    // Turning the rule off clears every separation, which a misspelt `enabled` must not do.
    if enabled.is_none()
        && let Some(unknown) = fields.unknown().next()
    {
        return Err(DocumentError::NoEnabledField { unknown });
    }
    policy.repeat = enabled.unwrap_or(false).then_some(rule);
    Ok(())
}

fn read_hang_detection(
    fields: &mut Fields,
    policy: &mut Policy,
    unknown: &mut Vec<String>,
) -> Result<(), DocumentError> {
    let mut detection = fields.object("HangDetection")?;
    let mut limits = detection.object("Threshold")?;
    let default = HangRule::default();
    let mut limit = |name, max, default: f64| {
        limits.number(name, 0..=max, default as u64).map(|number| number as f64)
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

fn read_switch_levels(
    fields: &mut Fields,
    policy: &mut Policy,
    _: &mut Vec<String>,
) -> Result<(), DocumentError> {
    let mut levels: Option<BTreeMap<String, Level>> = None;
    for (name, level) in [
        ("NotHandleFaultCodes", Level::NotHandle),
        ("SubHealthFaultCodes", Level::SubHealth),
        ("RestartRequestFaultCodes", Level::RestartRequest),
        ("PreSeparateFaultCodes", Level::PreSeparate),
        ("SeparateFaultCodes", Level::Separate),
        ("ResetFaultCodes", Level::Separate),
    ] {
        let Some(codes) = fields.strings::<switch_faults::Code>(name)? else { continue };
        let levels = levels.get_or_insert_default();
        for code in codes {
            let known = levels.entry(code.to_string()).or_insert(level);
            *known = known.worse(level);
        }
    }
    let levels = levels.ok_or(DocumentError::NoSwitchCodes)?;
    policy.alarms.levels.insert(Source::Switch, levels);
    Ok(())
}

/// As with NodeD, a code may be in only one list.
fn read_host_levels(
    fields: &mut Fields,
    policy: &mut Policy,
    unknown: &mut Vec<String>,
) -> Result<(), DocumentError> {
    let mut lists = fields.object("FaultTypeCode")?;
    let mut levels: Option<BTreeMap<String, Level>> = None;
    for (name, level) in [
        ("NotHandleFaultCodes", Level::NotHandle),
        ("PreSeparateFaultCodes", Level::PreSeparate),
        ("SeparateFaultCodes", Level::Separate),
    ] {
        let Some(codes) = lists.strings::<host_faults::Code>(name)? else { continue };
        let levels = levels.get_or_insert_default();
        for code in codes {
            if levels.insert(code.to_string(), level).is_some_and(|other| other != level) {
                return Err(lists.invalid(name, &format!("{code} is in another list too")));
            }
        }
    }
    let levels = levels.ok_or(DocumentError::NoHostCodes)?;
    policy.alarms.levels.insert(Source::Host, levels);
    unknown.extend(lists.unknown());
    Ok(())
}

/// For a chip that is listed twice, the first entry applies.
fn read_nic_mapping(
    fields: &mut Fields,
    policy: &mut Policy,
    unknown: &mut Vec<String>,
) -> Result<(), DocumentError> {
    let Some(entries) = fields.objects("npuNics")? else {
        return Err(fields.invalid("npuNics", "expected a list"));
    };
    policy.interfaces.clear();
    for mut entry in entries {
        let chip = entry.number("npuId", 0..=255, u64::MAX)? as u32;
        let Some(names) = entry.strings("nicNames")? else {
            return Err(entry.invalid("nicNames", "expected a list of interfaces"));
        };
        policy.interfaces.entry(chip).or_insert(names);
        unknown.extend(entry.unknown());
    }
    Ok(())
}
