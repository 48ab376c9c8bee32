//! The `policy` section of the settings file: short overrides that win over the vendor's files.

use std::collections::BTreeMap;

use npu_agent_model::{
    Check, FreeHours, Level, Policy, Threshold, Value, WindowHours, from_yaml, one_of,
};
use npu_hal::FaultCode;
use serde::{Deserialize, Deserializer, de};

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
            if let Some(Parsed(WindowHours(window))) = ours.fault_window_hours {
                rule.window = window;
            }
            if let Some(Parsed(Threshold(threshold))) = ours.fault_threshold {
                rule.threshold = threshold;
            }
            if let Some(Parsed(FreeHours(release))) = ours.fault_free_hours {
                rule.release = release;
            }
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

/// A code's own level cannot be `ManuallySeparateNPU`, which only a rule can reach.
impl Value for OwnLevel {
    fn parse(text: &str) -> Result<Self, String> {
        one_of(text, &Level::named()[..Level::ManuallySeparate as usize]).map(Self)
    }
}
