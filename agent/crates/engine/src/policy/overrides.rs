//! The `policy` section of the settings file: short overrides that win over the vendor's files.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use npu_hal::FaultCode;
use serde::{Deserialize, Deserializer, de};

use super::value::{Value, from_yaml, one_of};
use npu_agent_model::{Check, HOUR};
use npu_agent_model::{Level, Policy};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct PolicyOverrides {
    levels: Option<BTreeMap<FaultCode, Parsed<OwnLevel>>>,
    repeat_offenders: Option<RepeatOffenders>,
    #[serde(deserialize_with = "from_yaml")]
    hang_detection: Option<bool>,
    withhold: Option<Vec<Parsed<Check>>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct RepeatOffenders {
    #[serde(deserialize_with = "from_yaml")]
    enabled: Option<bool>,
    fault_window_hours: Option<Parsed<WindowHours>>,
    fault_threshold: Option<Parsed<Threshold>>,
    fault_free_hours: Option<Parsed<FreeHours>>,
}

impl PolicyOverrides {
    pub fn enables_repeat_offenders(&self) -> bool {
        self.repeat_offenders.as_ref().is_some_and(|ours| ours.enabled == Some(true))
    }

    pub fn apply(&self, policy: &mut Policy) {
        policy.levels.extend(self.levels.iter().flatten().map(|(code, level)| (*code, level.0.0)));
        policy.withhold.extend(self.withhold.iter().flatten().map(|check| check.0));
        if let Some(on) = self.hang_detection {
            policy.hang = on.then(|| policy.hang.unwrap_or_default());
        }
        let Some(ours) = &self.repeat_offenders else { return };
        if let Some(on) = ours.enabled {
            policy.repeat = on.then(|| policy.repeat.unwrap_or_default());
        }
        if let Some(rule) = &mut policy.repeat {
            rule.window = ours.fault_window_hours.map_or(rule.window, |it| it.0.0);
            rule.threshold = ours.fault_threshold.map_or(rule.threshold, |it| it.0.0);
            rule.release = ours.fault_free_hours.map_or(rule.release, |it| it.0.0);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Parsed<T>(T);

impl<'de, T: Value> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        T::parse(String::deserialize(yaml)?.trim()).map(Self).map_err(de::Error::custom)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct OwnLevel(Level);
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WindowHours(pub Duration);
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Threshold(pub usize);
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FreeHours(pub Option<Duration>);

fn within(text: &str, range: RangeInclusive<u32>, what: &str) -> Result<u32, String> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number
        .ok_or_else(|| format!("{text:?} is not {what} from {} to {}", range.start(), range.end()))
}

impl Value for WindowHours {
    fn parse(text: &str) -> Result<Self, String> {
        within(text, 1..=720, "a window in hours").map(|hours| Self(hours * HOUR))
    }
}

impl Value for Threshold {
    fn parse(text: &str) -> Result<Self, String> {
        within(text, 1..=50, "a threshold").map(|count| Self(count as usize))
    }
}

impl Value for FreeHours {
    fn parse(text: &str) -> Result<Self, String> {
        let hours = (text != "-1").then(|| within(text, 1..=240, "-1, for never, or hours"));
        hours.transpose().map(|hours| Self(hours.map(|hours| hours * HOUR)))
    }
}

impl Value for Level {
    fn parse(text: &str) -> Result<Self, String> {
        one_of(text, &Self::NAMES)
    }
}

/// Only a rule can separate a chip for an operator to release.
impl Value for OwnLevel {
    fn parse(text: &str) -> Result<Self, String> {
        one_of(text, &Level::named()[..Level::ManuallySeparate as usize]).map(Self)
    }
}

impl Value for FaultCode {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|error: npu_hal::ParseFaultCodeError| error.to_string())
    }
}

impl Value for Check {
    fn parse(text: &str) -> Result<Self, String> {
        let names = [
            ("hang", Self::Hang),
            ("leftover-process", Self::LeftoverProcess),
            ("stray-process", Self::StrayProcess),
            ("network", Self::Network),
            ("address", Self::Address),
        ];
        one_of(text, &names)
    }
}
