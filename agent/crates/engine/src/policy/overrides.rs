//! The `policy` section of the settings file: short overrides that win over the vendor's files.

use std::collections::BTreeMap;

use npu_agent_document::{Document, Item, Mistake, Warnings};
use npu_agent_mindcluster::code_lists::check_length;
use npu_agent_model::{
    Check, DegradationLimits, FreeHours, Level, Policy, Threshold, Value, WindowHours, one_of,
};
use npu_hal::FaultCode;

use super::{degradation, keys};

/// The section's key in the settings file.
pub const SECTION: &str = "policy";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PolicyOverrides {
    levels: BTreeMap<FaultCode, Level>,
    repeat_offenders: Option<bool>,
    fault_window: Option<WindowHours>,
    fault_threshold: Option<Threshold>,
    fault_free: Option<FreeHours>,
    hang_detection: Option<bool>,
    degradation: DegradationLimits,
    withhold: Vec<Check>,
}

impl PolicyOverrides {
    /// Reads the section from the text of a whole settings file.
    pub fn parse(settings: &str, warnings: &mut Warnings) -> Result<Self, Mistake> {
        let document = Document::yaml(settings)?;
        match document.root().distinct_entries()?.iter().find(|(key, _)| *key == SECTION) {
            Some((_, section)) => Self::read(section, warnings),
            None => Ok(Self::default()),
        }
    }

    fn read(section: &Item, warnings: &mut Warnings) -> Result<Self, Mistake> {
        let [levels, repeat, hang, degradation, withhold] = section.keys(keys::POLICY)?;
        let [enabled, window, threshold, free] = repeat.keys(keys::REPEAT_OFFENDERS)?;
        Ok(Self {
            levels: read_levels(&levels, warnings)?,
            repeat_offenders: enabled.value()?,
            fault_window: window.value()?,
            fault_threshold: threshold.value()?,
            fault_free: free.value()?,
            hang_detection: hang.value()?,
            degradation: degradation::read(&degradation)?,
            withhold: withhold.list().iter().map(Item::required).collect::<Result<_, _>>()?,
        })
    }

    pub(super) fn enables_repeat_offenders(&self) -> bool {
        self.repeat_offenders == Some(true)
    }

    pub(super) fn apply(&self, policy: &mut Policy) {
        policy.levels.extend(&self.levels);
        policy.degradation.clone_from(&self.degradation);
        policy.withhold.extend(&self.withhold);
        if let Some(on) = self.hang_detection {
            policy.hang = on.then(|| policy.hang.unwrap_or_default());
        }
        if let Some(on) = self.repeat_offenders {
            policy.repeat = on.then(|| policy.repeat.unwrap_or_default());
            policy.repeat_disabled = !on;
        }
        if let Some(rule) = &mut policy.repeat {
            if let Some(WindowHours(window)) = self.fault_window {
                rule.window = window;
            }
            if let Some(Threshold(threshold)) = self.fault_threshold {
                rule.threshold = threshold;
            }
            if let Some(FreeHours(release)) = self.fault_free {
                rule.release = release;
            }
        }
    }
}

fn read_levels(map: &Item, warnings: &mut Warnings) -> Result<BTreeMap<FaultCode, Level>, Mistake> {
    let mut levels = BTreeMap::new();
    for (key, item) in map.entries()? {
        let code = FaultCode::parse(key).map_err(|why| item.mistake(why))?;
        check_length(key, &item, warnings);
        let OwnLevel(level) = item.required()?;
        if levels.insert(code, level).is_some() {
            warnings
                .add(item.mistake(format_args!("{code} is listed twice, and is taken as {level}")));
        }
    }
    Ok(levels)
}

struct OwnLevel(Level);

/// A code's own level cannot be `ManuallySeparateNPU`, which only a rule can reach.
impl Value for OwnLevel {
    fn parse(text: &str) -> Result<Self, String> {
        one_of(text, &Level::named()[..Level::ManuallySeparate as usize]).map(Self)
    }
}
