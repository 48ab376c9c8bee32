//! The vendor's policy files. As in the vendor's software, each replaces its whole part of the policy.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use npu_agent_document::{Item, Mistake, Warnings};
use npu_agent_model::{
    DurationRule, FreeHours, FrequencyRule, HangRule, LINK_DOWN, Level, NETWORK_CODES, Policy,
    RepeatRule, Source, Threshold, WindowHours, excerpt,
};
use npu_hal::FaultCode;

use crate::code_lists::{self, add_level, read_chip_code, read_hexadecimal, without_blanks};
use crate::document_error::DocumentError;
use crate::{host_faults, switch_faults};

type Reader = fn(&Item, &mut Policy, &mut Warnings) -> Result<(), DocumentError>;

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
    /// Reads the document into `policy`. After an error, `policy` may be partly changed and must be
    /// discarded.
    pub fn apply(&self, text: &str, policy: &mut Policy) -> Result<Warnings, DocumentError> {
        self.apply_with(text, policy, Warnings::default())
    }

    /// Like [`Self::apply`], for a document that was accepted earlier. An earlier release ignored
    /// misspelt keys, and the policy that it had in force must stay so after an upgrade.
    pub fn apply_accepted(&self, text: &str, policy: &mut Policy) -> Result<(), DocumentError> {
        self.apply_with(text, policy, Warnings::ignoring_unknown_keys()).map(drop)
    }

    fn apply_with(
        &self,
        text: &str,
        policy: &mut Policy,
        mut warnings: Warnings,
    ) -> Result<Warnings, DocumentError> {
        let parsed = if self.name.ends_with(".json") {
            npu_agent_document::Document::json(text)?
        } else {
            npu_agent_document::Document::yaml(text)?
        };
        if parsed.root().is_absent() {
            return Err(DocumentError::Empty);
        }
        (self.read)(&parsed.root(), policy, &mut warnings)?;
        Ok(warnings)
    }
}

/// The lists of `faultCode.json`. Those without a level applied only with the flag `-useLargeModel`.
const LEVEL_LISTS: [(&str, Option<Level>); 16] = [
    ("NotHandleFaultCodes", Some(Level::NotHandle)),
    ("NotHandleFaultNetworkCodes", Some(Level::NotHandle)),
    ("SubHealthFaultCodes", Some(Level::SubHealth)),
    ("SubHealthFaultNetworkCodes", Some(Level::SubHealth)),
    ("RestartRequestCodes", Some(Level::RestartRequest)),
    ("RestartBusinessCodes", Some(Level::RestartBusiness)),
    ("RecoverRestartBusinessCodes", Some(Level::RestartBusiness)),
    ("FreeRestartNPUCodes", Some(Level::FreeRestart)),
    ("RestartNPUCodes", Some(Level::Restart)),
    ("PreSeparateNPUCodes", Some(Level::PreSeparate)),
    ("PreSeparateNPUNetworkCodes", Some(Level::PreSeparate)),
    ("SeparateNPUCodes", Some(Level::Separate)),
    ("SeparateNPUNetworkCodes", Some(Level::Separate)),
    ("LargeModelNotHandleFaultCodes", None),
    ("LargeModelPreSeparateNPUCodes", None),
    ("LargeModelSeparateNPUCodes", None),
];

/// In the vendor's 5.0, the network lists had this word for a link that is down.
const DISCONNECTED: &str = "Disconnected";

fn read_levels(
    root: &Item,
    policy: &mut Policy,
    warnings: &mut Warnings,
) -> Result<(), DocumentError> {
    let lists = root.vendor_keys(LEVEL_LISTS.map(|(name, _)| name), warnings)?;
    let mut levels = BTreeMap::new();
    let mut disconnected = None;
    for ((name, level), list) in LEVEL_LISTS.into_iter().zip(lists) {
        let Some(level) = level else { continue };
        for item in without_blanks(&list, warnings) {
            if !name.ends_with("NetworkCodes") {
                add_level(&mut levels, (read_chip_code(&item, warnings)?, level), &item, warnings);
            } else if item.text()?.eq_ignore_ascii_case(DISCONNECTED) {
                disconnected = Some(level);
                warnings.add(item.mistake(format_args!(
                    "{DISCONNECTED:?} is no code, and is skipped; a link that is down has this \
                     list's level unless {LINK_DOWN} is listed"
                )));
            } else if let Some(code) = read_network_code(&item, warnings)? {
                add_level(&mut levels, (code, level), &item, warnings);
            }
        }
    }
    if let Some(level) = disconnected {
        levels.entry(LINK_DOWN).or_insert(level);
    }
    if levels.is_empty() {
        return Err(DocumentError::NoChipCodes);
    }
    policy.levels = levels;
    Ok(())
}

/// `None`, with a warning, for an entry of a network list that no network fault can match.
fn read_network_code(item: &Item, warnings: &mut Warnings) -> Result<Option<FaultCode>, Mistake> {
    let text = item.quoted_text()?;
    let code = text.parse().ok().filter(|code| NETWORK_CODES.contains(code));
    if code.is_none() {
        let text = excerpt(text);
        warnings.add(
            item.mistake(format_args!(
                "{} is no network code, and is ignored",
                text.escape_debug()
            )),
        );
    }
    Ok(code)
}

fn read_rules(
    root: &Item,
    policy: &mut Policy,
    warnings: &mut Warnings,
) -> Result<(), DocumentError> {
    // `GraceTolerance` has no effect in the vendor's plugin either.
    let [frequency, duration, _] =
        root.vendor_keys(["FaultFrequency", "FaultDuration", "GraceTolerance"], warnings)?;
    if frequency.is_absent() && duration.is_absent() {
        if let Some(unknown) = warnings.unknown_keys().first() {
            return Err(DocumentError::NoRules { unknown: unknown.clone() });
        }
        warnings.add(root.mistake(
            "there is no FaultFrequency or FaultDuration, so those rules are all off; if that is \
             meant, give an empty list",
        ));
    }
    policy.frequency = rules_by_code(&frequency, warnings, frequency_rule)?;
    policy.duration = rules_by_code(&duration, warnings, duration_rule)?;
    Ok(())
}

/// Returns the rule's codes and the rule, or `None` if it has no codes.
type RuleReader<T> = for<'a> fn(&Item<'a>, &mut Warnings) -> Result<ListedRule<'a, T>, Mistake>;
type ListedRule<'a, T> = Option<(Vec<Item<'a>>, T)>;

/// `None`, with a warning, if there are none. The rest of such a rule need not be valid.
fn codes_of_rule<'a>(list: &Item<'a>, warnings: &mut Warnings) -> Option<Vec<Item<'a>>> {
    let codes = without_blanks(list, warnings);
    if codes.is_empty() {
        warnings.add(list.mistake("the rule has no codes, and is skipped"));
        return None;
    }
    Some(codes)
}

fn frequency_rule<'a>(
    rule: &Item<'a>,
    warnings: &mut Warnings,
) -> Result<ListedRule<'a, FrequencyRule>, Mistake> {
    const NEVER: u64 = 1 << 32;
    let keys = ["EventId", "FaultHandling", "TimeWindow", "Times", "ReleaseTimeWindow"];
    let [codes, level, window, times, release] = rule.vendor_keys(keys, warnings)?;
    let Some(codes) = codes_of_rule(&codes, warnings) else { return Ok(None) };
    let level = level.required()?;
    let window = Duration::from_secs(window.number(60..=864_000, 0)?);
    let release = match release.number(0..=NEVER, 0)? {
        0 | NEVER if level == Level::ManuallySeparate => None,
        // Before 26.0 there was no such key, and a rule applied while its faults were in the window.
        _ if release.is_absent() => {
            warnings.add(release.mistake("this is not given, so the rule ends after TimeWindow"));
            Some(window)
        }
        seconds @ 60..NEVER => Some(Duration::from_secs(seconds)),
        _ => {
            return Err(release.mistake(
                "expected 60 to 4294967295 seconds; only ManuallySeparateNPU may have 0, for never",
            ));
        }
    };
    let times = times.number(1..=100, 0)? as usize;
    Ok(Some((codes, FrequencyRule { window, times, level, release })))
}

fn duration_rule<'a>(
    rule: &Item<'a>,
    warnings: &mut Warnings,
) -> Result<ListedRule<'a, DurationRule>, Mistake> {
    let keys = ["EventId", "FaultHandling", "FaultTimeout", "RecoverTimeout"];
    let [codes, handling, timeout, recover] = rule.vendor_keys(keys, warnings)?;
    let Some(codes) = codes_of_rule(&codes, warnings) else { return Ok(None) };
    let level = handling.required()?;
    if level == Level::ManuallySeparate {
        return Err(handling.mistake("a duration rule takes any level but ManuallySeparateNPU"));
    }
    let timeout = Duration::from_secs(timeout.number(0..=600, 0)?);
    let recover = Duration::from_secs(recover.number(0..=86_400, 0)?);
    Ok(Some((codes, DurationRule { timeout, recover, level })))
}

/// For a code that is in several rules, the first rule applies.
fn rules_by_code<T: Copy>(
    rules: &Item,
    warnings: &mut Warnings,
    read: RuleReader<T>,
) -> Result<BTreeMap<FaultCode, T>, Mistake> {
    let mut by_code = BTreeMap::new();
    for rule in rules.list() {
        let Some((codes, rule)) = read(&rule, warnings)? else { continue };
        for item in codes {
            match by_code.entry(read_hexadecimal::<FaultCode>(&item, warnings)?) {
                Entry::Vacant(entry) => {
                    entry.insert(rule);
                }
                Entry::Occupied(entry) => {
                    let why =
                        format!("{} is listed twice, and its first rule applies", entry.key());
                    warnings.add(item.mistake(why));
                }
            }
        }
    }
    Ok(by_code)
}

fn read_repeat_offenders(
    root: &Item,
    policy: &mut Policy,
    warnings: &mut Warnings,
) -> Result<(), DocumentError> {
    let [enabled, separate, release] =
        root.vendor_keys(["enabled", "separate", "release"], warnings)?;
    // Another word for `enabled` must not turn the rule off.
    if enabled.is_absent()
        && let Some(unknown) = warnings.unknown_keys().first()
    {
        return Err(DocumentError::NoEnabledField { unknown: unknown.clone() });
    }
    let [window, threshold] =
        separate.vendor_keys(["fault_window_hours", "fault_threshold"], warnings)?;
    let [free] = release.vendor_keys(["fault_free_hours"], warnings)?;
    let mut rule = RepeatRule::default();
    if let Some(WindowHours(window)) = window.value()? {
        rule.window = window;
    }
    if let Some(Threshold(threshold)) = threshold.value()? {
        rule.threshold = threshold;
    }
    if let Some(FreeHours(after)) = free.value()? {
        rule.release = after;
    }
    if enabled.is_absent() {
        warnings.add(root.mistake(
            "there is no `enabled`, so the rule is off; if that is meant, set it to false",
        ));
    }
    let enabled = enabled.value()?;
    policy.repeat = (enabled == Some(true)).then_some(rule);
    policy.repeat_disabled = enabled == Some(false);
    Ok(())
}

fn read_hang_detection(
    root: &Item,
    policy: &mut Policy,
    warnings: &mut Warnings,
) -> Result<(), DocumentError> {
    let [detection] = root.vendor_keys(["HangDetection"], warnings)?;
    let [enabled, limits] = detection.vendor_keys(["Enabled", "Threshold"], warnings)?;
    let keys =
        ["AICoreUtilization", "HbmMemoryDelta", "TrafficDelta", "CPUTimeDelta", "DetectDuration"];
    let [load, memory, traffic, cpu, rounds] = limits.vendor_keys(keys, warnings)?;
    let default = HangRule::default();
    let limit = |item: Item, max, default: f64| {
        item.number(0..=max, default as u64).map(|number| number as f64)
    };
    let rule = HangRule {
        load_percent: limit(load, 100, default.load_percent)?,
        memory_growth_percent: limit(memory, 100, default.memory_growth_percent)?,
        packets: limit(traffic, u32::MAX.into(), default.packets)?,
        cpu_seconds: limit(cpu, u32::MAX.into(), default.cpu_seconds)?,
        rounds: match rounds.number(0..=10_000, 0)? as u32 {
            0 => default.rounds,
            rounds => rounds,
        },
    };
    policy.hang = enabled.value()?.unwrap_or(false).then_some(rule);
    Ok(())
}

fn read_switch_levels(
    root: &Item,
    policy: &mut Policy,
    warnings: &mut Warnings,
) -> Result<(), DocumentError> {
    const LISTS: [(&str, Level); 6] = [
        ("NotHandleFaultCodes", Level::NotHandle),
        ("SubHealthFaultCodes", Level::SubHealth),
        ("RestartRequestFaultCodes", Level::RestartRequest),
        ("PreSeparateFaultCodes", Level::PreSeparate),
        ("SeparateFaultCodes", Level::Separate),
        ("ResetFaultCodes", Level::Separate),
    ];
    let lists = root.vendor_keys(LISTS.map(|(name, _)| name), warnings)?;
    if lists.iter().all(Item::is_absent) {
        return Err(DocumentError::NoSwitchCodes);
    }
    let mut levels = BTreeMap::new();
    for ((_, level), list) in LISTS.into_iter().zip(lists) {
        for item in without_blanks(&list, warnings) {
            let code: switch_faults::Code = code_lists::read(&item)?;
            add_level(&mut levels, (code.to_string(), level), &item, warnings);
        }
    }
    policy.alarms.levels.insert(Source::Switch, levels);
    Ok(())
}

/// As with NodeD, a code may be in only one list.
fn read_host_levels(
    root: &Item,
    policy: &mut Policy,
    warnings: &mut Warnings,
) -> Result<(), DocumentError> {
    const LISTS: [(&str, Level); 3] = [
        ("NotHandleFaultCodes", Level::NotHandle),
        ("PreSeparateFaultCodes", Level::PreSeparate),
        ("SeparateFaultCodes", Level::Separate),
    ];
    let [lists] = root.vendor_keys(["FaultTypeCode"], warnings)?;
    let lists = lists.vendor_keys(LISTS.map(|(name, _)| name), warnings)?;
    if lists.iter().all(Item::is_absent) {
        return Err(DocumentError::NoHostCodes);
    }
    let mut levels = BTreeMap::new();
    for ((_, level), list) in LISTS.into_iter().zip(lists) {
        for item in without_blanks(&list, warnings) {
            let code = read_hexadecimal::<host_faults::Code>(&item, warnings)?.to_string();
            if levels.get(&code).is_some_and(|other| *other != level) {
                return Err(item.mistake(format_args!("{code} is in another list too")).into());
            }
            add_level(&mut levels, (code, level), &item, warnings);
        }
    }
    policy.alarms.levels.insert(Source::Host, levels);
    Ok(())
}

/// For a chip that is listed twice, the first entry applies.
fn read_nic_mapping(
    root: &Item,
    policy: &mut Policy,
    warnings: &mut Warnings,
) -> Result<(), DocumentError> {
    let [entries] = root.vendor_keys(["npuNics"], warnings)?;
    policy.interfaces.clear();
    for entry in entries.required_list()? {
        let [id, interfaces] = entry.vendor_keys(["npuId", "nicNames"], warnings)?;
        let chip = id.number(0..=255, u64::MAX)? as u32;
        let mut names = Vec::new();
        for name in interfaces.required_list()? {
            names.push(name.quoted_text()?.to_owned());
        }
        if policy.interfaces.contains_key(&chip) {
            warnings.add(id.mistake(format_args!("{chip} is listed twice, and the first applies")));
        }
        policy.interfaces.entry(chip).or_insert(names);
    }
    Ok(())
}
