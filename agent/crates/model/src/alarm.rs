//! Alarms about the node as a whole, from its switches or its BMC.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::intervals::Intervals;
use crate::level::Level;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Source {
    Switch,
    /// The BMC.
    Host,
}

impl Source {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// How long its last alarms stay in force while it cannot be read.
    pub fn keep_alarms_for(self, intervals: &Intervals) -> Duration {
        match self {
            Self::Switch => intervals.keep_switch_alarms,
            Self::Host => intervals.keep_host_alarms,
        }
    }
}

/// Whether the host has a source of alarms.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    /// The host has none, for this reason.
    Absent(String),
    Found {
        serial_number: Option<String>,
    },
}

pub type Origins = BTreeMap<Source, Origin>;

impl Origin {
    pub fn serial_number(&self) -> Option<&String> {
        match self {
            Self::Found { serial_number } => serial_number.as_ref(),
            Self::Absent(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alarm {
    pub code: String,
    /// Tells apart the alarms of one code, such as `switch 2 port 5`.
    pub place: String,
    pub meaning: String,
    /// Its level if the policy does not list its code.
    pub level: Level,
    /// The source's own record, for outputs that pass it on. The core does not read it.
    pub record: serde_json::Value,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AlarmPolicy {
    pub levels: BTreeMap<Source, BTreeMap<String, Level>>,
    /// The sources that may make running work leave. The others can only withhold chips.
    pub evicting: BTreeSet<Source>,
    /// The sources that are switched off. Their last alarms are dropped.
    pub ignored: BTreeSet<Source>,
}
