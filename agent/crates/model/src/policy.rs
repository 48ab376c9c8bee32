//! What is done about each fault. The defaults are the vendor's.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use npu_hal::{CommonFault, FaultCode};

use crate::alarm::AlarmPolicy;
use crate::codes::{JOB_HUNG, LINK_DOWN, NETWORK_CODES};
use crate::degradation_limits::DegradationLimits;
use crate::fault_table;
use crate::level::{Impact, Level};
use crate::time::HOUR;

/// A second fault of one of these codes within a day separates the chip until it is released.
#[rustfmt::skip]
const TWO_STRIKES: [u64; 41] = [
    0x80A1_8008, 0x80A3_8008, 0x80A5_8008, 0x80B5_8000, 0x80B7_8000, 0x80B9_8000, 0x80B9_8008,
    0x80BB_8000, 0x80BB_8008, 0x80BD_8000, 0x80BD_8008, 0x80C7_8008, 0x80C9_8000, 0x80C9_8008,
    0x80CB_8008, 0x80CD_8008, 0x80CF_8008, 0x80D9_8008, 0x80DE_1801, 0x80DF_8008, 0x80E0_1801,
    0x80E1_8008, 0x80E3_8008, 0x80E3_9200, 0x80E3_A202, 0x80E3_A203, 0x80E7_8000, 0x80E7_8008,
    0x80F1_8000, 0x80F1_8008, 0x80F3_8008, 0x80F7_8008, 0x8131_8008, 0x8133_8008, 0x813B_8008,
    0x8147_8008, 0x8157_8008, 0x815F_8008, 0x8193_8008, 0x8195_8008, 0x8197_8008,
];

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub levels: BTreeMap<FaultCode, Level>,
    pub frequency: BTreeMap<FaultCode, FrequencyRule>,
    pub duration: BTreeMap<FaultCode, DurationRule>,
    pub repeat: Option<RepeatRule>,
    /// `repeat` is `None` because the policy says `enabled: false`, and not for lack of a rule.
    pub repeat_disabled: bool,
    pub hang: Option<HangRule>,
    pub degradation: DegradationLimits,
    /// The checks that withhold a chip. The others only report.
    pub withhold: BTreeSet<Check>,
    pub hot_reset: bool,
    /// Whether a chip that has recovered returns without an operator.
    pub auto_stowing: bool,
    pub alarms: AlarmPolicy,
    /// The host's interfaces that may serve each place in the node, best first.
    pub interfaces: BTreeMap<u32, Vec<String>>,
}

/// `times` occurrences within `window` raise a chip to `level`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FrequencyRule {
    pub window: Duration,
    pub times: usize,
    pub level: Level,
    /// How long the code must be absent before the chip is released. `None` means never.
    pub release: Option<Duration>,
}

/// A fault that lasts longer than `timeout` raises a chip to `level`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DurationRule {
    pub timeout: Duration,
    pub recover: Duration,
    pub level: Level,
}

/// `threshold` harmful faults of one code within `window` separate a chip.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RepeatRule {
    pub window: Duration,
    pub threshold: usize,
    /// The time from when the threshold was last reached to the release. `None` means never.
    pub release: Option<Duration>,
}

/// A job is hung after `rounds` consecutive rounds in which it stays under all of these limits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HangRule {
    pub load_percent: f64,
    pub memory_growth_percent: f64,
    pub packets: f64,
    pub cpu_seconds: f64,
    pub rounds: u32,
}

/// A finding that is only reported, unless the policy's `withhold` names it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Check {
    Hang,
    LeftoverProcess,
    StrayProcess,
    Network,
    Address,
    Throttled,
    MemoryWear,
    LinkDegraded,
    LinkFlapping,
    PcieDegraded,
    Optics,
}

impl Default for RepeatRule {
    fn default() -> Self {
        Self { window: 24 * HOUR, threshold: 3, release: Some(48 * HOUR) }
    }
}

impl Default for HangRule {
    fn default() -> Self {
        Self {
            load_percent: 5.0,
            memory_growth_percent: 0.0,
            packets: 100.0,
            cpu_seconds: 5.0,
            rounds: 5,
        }
    }
}

impl Default for Policy {
    fn default() -> Self {
        let levels = fault_table::rows().iter().map(|row| (row.code, row.level)).collect();
        let daily = |times, release| FrequencyRule {
            window: 24 * HOUR,
            times,
            level: Level::ManuallySeparate,
            release,
        };
        let mut frequency =
            BTreeMap::from(TWO_STRIKES.map(|code| (FaultCode(code), daily(2, None))));
        frequency.insert(FaultCode(0x80E1_8005), daily(3, None));
        frequency.insert(LINK_DOWN, daily(5, Some(48 * HOUR)));
        let link = DurationRule {
            timeout: Duration::from_secs(20),
            recover: Duration::from_secs(60),
            level: Level::PreSeparate,
        };
        Self {
            levels,
            frequency,
            duration: BTreeMap::from([(LINK_DOWN, link)]),
            repeat: Some(RepeatRule::default()),
            repeat_disabled: false,
            hang: None,
            degradation: DegradationLimits::default(),
            withhold: BTreeSet::new(),
            hot_reset: false,
            auto_stowing: true,
            alarms: Default::default(),
            interfaces: BTreeMap::new(),
        }
    }
}

impl Policy {
    /// `None` for a code that is graded by the driver's severity.
    pub fn level(&self, code: FaultCode) -> Option<Level> {
        match (self.levels.get(&code), NETWORK_CODES.contains(&code)) {
            (Some(level), true) if level.wants_reset() => Some(Level::NotHandle),
            (None, true) => Some(Level::PreSeparate),
            (None, false) => CommonFault::of(code).map(|_| Level::PreSeparate),
            (level, _) => level.copied(),
        }
    }

    pub fn meaning(&self, code: FaultCode) -> Option<&'static str> {
        let in_table = fault_table::row(code).map(|row| row.meaning);
        in_table.or(CommonFault::of(code).map(CommonFault::meaning))
    }

    /// The table's meaning, or the driver's text if the table does not know the kind of fault.
    pub fn best_meaning<'a>(&self, code: FaultCode, driver_text: &'a str) -> Option<&'a str> {
        let is_partial = fault_table::row(code).is_some_and(|row| !row.names_kind());
        match (self.meaning(code), driver_text) {
            (meaning, "") => meaning,
            (Some(meaning), _) if !is_partial => Some(meaning),
            (_, text) => Some(text),
        }
    }

    /// A code's meaning, followed by `what`.
    pub fn about(&self, code: FaultCode, what: &str) -> String {
        format!("{}, {what}", self.meaning(code).unwrap_or("the fault"))
    }

    pub fn impact_of(&self, check: Check) -> Impact {
        if self.withhold.contains(&check) { Impact::Withhold } else { Impact::Report }
    }

    /// What a code at some level does to its chip.
    pub fn impact(&self, code: FaultCode, level: Level) -> Impact {
        match level {
            // A hang is inferred, and not reported by the driver, so it never evicts.
            _ if code == JOB_HUNG => {
                level.impact().clamp(self.impact_of(Check::Hang), Impact::Withhold)
            }
            _ if !NETWORK_CODES.contains(&code) => level.impact(),
            Level::NotHandle => Impact::Report,
            _ => self.impact_of(Check::Network),
        }
    }
}
