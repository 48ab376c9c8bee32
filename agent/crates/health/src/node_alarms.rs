//! Alarms about the node as a whole. Each is a reason on every chip.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::chip::Chip;
use super::{Cause, Core, Impact, Level, Moment, Reason, Timestamp, EndCondition};

/// For each source, counting those that have just cleared.
const MAX_ALARMS: usize = 512;
/// The worst codes. The others change no verdict.
const MAX_REASONS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Switch,
    /// The BMC.
    Host,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::Switch => "switch",
            Self::Host => "host",
        }
    }

    /// For so long the last alarms stand while the source cannot be read.
    pub fn polls_to_forget(self) -> u32 {
        match self {
            Self::Switch => 120,
            // A BMC takes minutes to restart.
            Self::Host => 600,
        }
    }
}

/// What is known of a source itself.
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
    /// What the source said, for outputs that pass it on. The core does not read it.
    pub record: serde_json::Value,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AlarmPolicy {
    pub levels: BTreeMap<Source, BTreeMap<String, Level>>,
    /// The sources that may make running work leave. The others withhold at most.
    pub evicting: BTreeSet<Source>,
    /// The sources that are switched off. What they last said is forgotten.
    pub ignored: BTreeSet<Source>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AlarmView {
    pub alarm: Alarm,
    /// As it is acted on.
    pub level: Level,
    /// The policy's level for its code, if there is one.
    pub listed: Option<Level>,
    pub may_evict: bool,
    pub since: Timestamp,
    pub end_condition: EndCondition,
}

impl AlarmView {
    /// `elsewhere` is how many other places the reason stands for.
    pub fn reason(&self, source: Source, elsewhere: usize) -> Reason {
        let Alarm { code, place, meaning, .. } = &self.alarm;
        let meaning = match elsewhere {
            0 => format!("{meaning}, at {place}"),
            more => format!("{meaning}, at {place} and {more} more"),
        };
        Reason {
            cause: Cause::NodeAlarm { source, code: code.clone(), level: self.level, meaning },
            impact: self.level.impact(),
            since: self.since,
            end_condition: match (source, self.end_condition) {
                (Source::Host, EndCondition::Clears) => EndCondition::Described("ends when the BMC clears it"),
                (_, end_condition) => end_condition,
            },
        }
    }
}

/// Worst first. A source that cannot be read has no entry.
pub type AlarmViews = BTreeMap<Source, Vec<AlarmView>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeAlarms(BTreeMap<Source, Vec<Known>>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Known {
    alarm: Alarm,
    since: Timestamp,
    /// When a report first left it out.
    cleared: Option<Moment>,
    /// It has been seen only while chips were being reset, which takes their links down.
    excused: bool,
    /// It has been seen only while a chip was booting, as after somebody else's reset.
    #[serde(default)]
    doubted: bool,
}

impl Core {
    /// Whether a reset has been made, and its chips are not back yet.
    pub(super) fn resetting(&self) -> bool {
        self.repair.iter().any(|repair| self.chips.keys().any(|id| repair.issued(id).is_some()))
    }

    /// `active` is all that the source has now, or `None` if it has long been silent.
    pub(super) fn alarmed(&mut self, source: Source, active: Option<Vec<Alarm>>, now: Timestamp) {
        let Some(active) = active else { return drop(self.alarms.0.remove(&source)) };
        let excused = self.resetting();
        let related = |chip: &&Chip| source != Source::Switch || chip.device.fabric.switched;
        let doubted = self.chips.values().filter(related).any(|chip| chip.contact.booting(now.at));
        let known = self.alarms.0.entry(source).or_default();
        let same = |a: &Alarm, b: &Alarm| (&a.code, &a.place) == (&b.code, &b.place);
        for it in known.iter_mut().filter(|it| !active.iter().any(|now| same(now, &it.alarm))) {
            it.cleared.get_or_insert(now.at);
        }
        if known.len() + active.len() > MAX_ALARMS {
            known.retain(|it| it.cleared.is_none());
        }
        for alarm in active.into_iter().take(MAX_ALARMS) {
            match known.iter_mut().find(|it| same(&it.alarm, &alarm)) {
                Some(it) => {
                    (it.alarm, it.cleared) = (alarm, None);
                    it.excused &= excused;
                    it.doubted &= doubted;
                }
                None => known.push(Known { alarm, since: now, cleared: None, excused, doubted }),
            }
        }
    }

    pub(super) fn expire_alarms(&mut self, now: Moment) {
        let (delay, ignored) = (self.timing.recovery_delay, &self.policy.alarms.ignored);
        self.alarms.0.retain(|source, _| !ignored.contains(source));
        self.origins.retain(|source, _| !ignored.contains(source));
        for known in self.alarms.0.values_mut() {
            known.retain(|it| it.cleared.is_none_or(|cleared| now < cleared + delay));
        }
    }

    pub(super) fn alarm_views(&self) -> AlarmViews {
        let (policy, delay) = (&self.policy.alarms, self.timing.recovery_delay);
        let view = |source, it: &Known| {
            let listed = policy.levels.get(source).and_then(|all| all.get(&it.alarm.code)).copied();
            let may_evict = policy.evicting.contains(source) && !it.doubted;
            let level = match listed.unwrap_or(it.alarm.level) {
                _ if it.excused => Level::NotHandle,
                level if level.impact() == Impact::Evict && !may_evict => Level::PreSeparate,
                level => level,
            };
            let end_condition = it.cleared.map_or(EndCondition::Clears, |at| EndCondition::Settles(at + delay));
            AlarmView {
                alarm: it.alarm.clone(),
                level,
                listed,
                may_evict,
                since: it.since,
                end_condition,
            }
        };
        let views = self.alarms.0.iter().map(|(source, known)| {
            let mut views: Vec<_> = known.iter().map(|it| view(source, it)).collect();
            views.sort_by_key(|it| (Reverse((it.level.impact(), it.level)), it.end_condition.deadline()));
            (*source, views)
        });
        views.collect()
    }

    /// One for each code, however many places have it.
    pub(super) fn alarm_reasons(&self) -> Vec<Reason> {
        let mut reasons = Vec::new();
        for (source, views) in self.alarm_views() {
            let mut seen = BTreeSet::new();
            for it in views.iter().filter(|it| seen.insert(&it.alarm.code)).take(MAX_REASONS) {
                let places = views.iter().filter(|other| other.alarm.code == it.alarm.code);
                reasons.push(it.reason(source, places.count() - 1));
            }
        }
        reasons
    }
}

impl Cause {
    /// The code, as it is shown, and the level of a chip's fault or of a node's alarm.
    pub fn coded(&self) -> Option<(String, Level)> {
        match self {
            Self::NodeAlarm { code, level, .. } => Some((code.clone(), *level)),
            _ => self.graded().map(|(code, level)| (code.to_string(), level)),
        }
    }
}
