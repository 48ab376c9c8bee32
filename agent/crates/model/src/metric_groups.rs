//! The groups in which operators choose metrics, and the `metric-groups` setting.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{EnumCount, IntoStaticStr, VariantArray};

use crate::duration_text::parse_duration;
use crate::value::{Value, one_of};

/// The groups of the vendor's exporter.
#[derive(Clone, Copy, Debug, PartialEq, EnumCount, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "camelCase")]
pub enum MetricGroup {
    Version,
    NodeBase,
    Utilization,
    Npu,
    Hbm,
    Ddr,
    Network,
    Roce,
    Optical,
    Hccs,
    Pcie,
    Sio,
    Ub,
    Vnpu,
}

impl MetricGroup {
    /// Every group with its name.
    pub fn named() -> [(&'static str, Self); Self::COUNT] {
        std::array::from_fn(|index| (Self::VARIANTS[index].into(), Self::VARIANTS[index]))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rate {
    Off,
    Usual,
    Every(Duration),
}

impl Rate {
    pub const LONGEST_INTERVAL: Duration = Duration::from_secs(86_400);
}

/// The rate that an operator has chosen for each [`MetricGroup`], if any.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rates([Option<Rate>; MetricGroup::COUNT]);

impl Rates {
    pub const USUAL: Self = Self([None; MetricGroup::COUNT]);

    pub fn from_fn(rate: impl Fn(MetricGroup) -> Rate) -> Self {
        Self(std::array::from_fn(|index| Some(rate(MetricGroup::VARIANTS[index]))))
    }

    pub fn of(&self, group: MetricGroup) -> Rate {
        self.0[group as usize].unwrap_or(Rate::Usual)
    }

    pub fn set(&mut self, group: MetricGroup, rate: Rate) {
        self.0[group as usize] = Some(rate);
    }

    /// Sets the rate of the group called `name`, unless it has been given another.
    pub fn choose(&mut self, name: &str, rate: Rate) -> Result<(), String> {
        let group = one_of(name.trim(), &MetricGroup::named())?;
        match self.0[group as usize].replace(rate) {
            Some(earlier) if earlier != rate => Err(format!("{name:?} is given twice")),
            _ => Ok(()),
        }
    }

    /// These choices, and those of `other` for the groups that have none here.
    pub fn or(self, other: Self) -> Self {
        Self(std::array::from_fn(|group| self.0[group].or(other.0[group])))
    }
}

fn parse_rate(text: &str) -> Option<Rate> {
    let allowed = Duration::from_secs(1)..=Rate::LONGEST_INTERVAL;
    match parse_duration(text) {
        Ok(interval) if allowed.contains(&interval) => Some(Rate::Every(interval)),
        // Helm turns `off` into `false`. A bare 1 is more likely an interval without its unit.
        _ if text.len() > 1 => Some(if bool::parse(text).ok()? { Rate::Usual } else { Rate::Off }),
        _ => None,
    }
}

impl Value for Rates {
    const PAIRS: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let mut rates = Self::USUAL;
        for choice in text.split(',').map(str::trim).filter(|choice| !choice.is_empty()) {
            let malformed = || {
                format!("{choice:?} is not like optical=off, optical=on or hccs=10s (1s to 24h)")
            };
            let (name, rate) = choice.split_once('=').ok_or_else(malformed)?;
            rates.choose(name, parse_rate(rate.trim()).ok_or_else(malformed)?)?;
        }
        Ok(rates)
    }
}
