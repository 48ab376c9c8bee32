//! Alarms about the node as a whole. Each is a reason on every chip that it can affect.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use npu_agent_model::{
    Alarm, AlarmPolicy, AlarmView, AlarmViews, Confirmation, EndCondition, Impact, Level, Moment,
    Origin, Origins, Reason, Source, Timestamp,
};
use npu_agent_state::health as stored;
use npu_hal::Device;

/// For each source, including the alarms that have just cleared.
const MAX_ALARMS: usize = 512;
/// Only the worst codes become reasons. The others could not change a verdict.
const MAX_REASONS: usize = 8;

#[derive(Default)]
pub struct NodeAlarms {
    known: BTreeMap<Source, Vec<KnownAlarm>>,
    origins: Origins,
    /// When each source last listed its alarms.
    reported: BTreeMap<Source, Moment>,
}

struct KnownAlarm {
    alarm: Alarm,
    since: Timestamp,
    /// When a report first left it out.
    cleared: Option<Moment>,
    /// It has been seen only while the agent was resetting chips, which takes their links down.
    /// Such an alarm is only reported.
    during_reset: bool,
    /// It has been seen only while a chip was booting, as after a reset by another program. Such
    /// an alarm does not evict.
    during_boot: bool,
}

/// Whether a source's alarms concern a chip.
pub fn affects(source: Source, device: &Device) -> bool {
    source != Source::Switch || device.fabric.switched
}

fn is_same(one: &Alarm, other: &Alarm) -> bool {
    one.code == other.code && one.place == other.place
}

impl KnownAlarm {
    fn view(&self, source: Source, policy: &AlarmPolicy, recovery_delay: Duration) -> AlarmView {
        let listed = policy.levels.get(&source).and_then(|levels| levels.get(&self.alarm.code));
        let may_evict = policy.evicting.contains(&source) && !self.during_boot;
        let mut level = listed.copied().unwrap_or(self.alarm.level);
        if self.during_reset {
            level = Level::NotHandle;
        } else if level.impact() == Impact::Evict && !may_evict {
            level = Level::PreSeparate;
        }
        AlarmView {
            alarm: self.alarm.clone(),
            level,
            listed: listed.copied(),
            may_evict,
            since: self.since,
            end_condition: match self.cleared {
                Some(cleared) => EndCondition::Settles(cleared + recovery_delay),
                None => EndCondition::Clears,
            },
        }
    }

    fn save(&self) -> stored::KnownAlarm {
        let Alarm { code, place, meaning, level, record } = self.alarm.clone();
        stored::KnownAlarm {
            alarm: stored::Alarm { code, place, meaning, level: level.into(), record },
            since: self.since.into(),
            cleared: self.cleared,
            during_reset: self.during_reset,
            during_boot: self.during_boot,
        }
    }

    fn restore(stored: &stored::KnownAlarm) -> Self {
        let stored::Alarm { code, place, meaning, level, record } = stored.alarm.clone();
        Self {
            alarm: Alarm { code, place, meaning, level: level.into(), record },
            since: stored.since.into(),
            cleared: stored.cleared,
            during_reset: stored.during_reset,
            during_boot: stored.during_boot,
        }
    }
}

impl NodeAlarms {
    /// `active` is every alarm that the source has now.
    pub fn update(
        &mut self,
        source: Source,
        active: &[Alarm],
        during_reset: bool,
        during_boot: bool,
        now: Timestamp,
    ) {
        self.reported.insert(source, now.at);
        let alarms = self.known.entry(source).or_default();
        for known in alarms.iter_mut() {
            if !active.iter().any(|alarm| is_same(alarm, &known.alarm)) {
                known.cleared.get_or_insert(now.at);
            }
        }
        if alarms.len() + active.len() > MAX_ALARMS {
            alarms.retain(|known| known.cleared.is_none());
        }
        for alarm in active.iter().take(MAX_ALARMS).cloned() {
            match alarms.iter_mut().find(|known| is_same(&known.alarm, &alarm)) {
                Some(known) => {
                    known.alarm = alarm;
                    known.cleared = None;
                    known.during_reset &= during_reset;
                    known.during_boot &= during_boot;
                }
                None => {
                    let cleared = None;
                    alarms.push(KnownAlarm {
                        alarm,
                        since: now,
                        cleared,
                        during_reset,
                        during_boot,
                    });
                }
            }
        }
    }

    /// The caller must judge whether the time of the report is recent.
    pub fn confirmation(&self, source: Source, code: &str) -> Confirmation {
        let may_evict = |known: &KnownAlarm| !known.during_reset && !known.during_boot;
        let mut alarms = self.known.get(&source).into_iter().flatten();
        if !alarms
            .any(|known| known.alarm.code == code && known.cleared.is_none() && may_evict(known))
        {
            return Confirmation::Cleared;
        }
        self.reported.get(&source).copied().map_or(Confirmation::Stale, Confirmation::At)
    }

    /// The source has not answered for a long time.
    pub fn forget(&mut self, source: Source) {
        self.known.remove(&source);
    }

    pub fn set_origin(&mut self, source: Source, origin: Origin) {
        self.origins.insert(source, origin);
    }

    pub fn origins(&self) -> &Origins {
        &self.origins
    }

    pub fn expire(&mut self, policy: &AlarmPolicy, recovery_delay: Duration, now: Moment) {
        self.known.retain(|source, _| !policy.ignored.contains(source));
        self.origins.retain(|source, _| !policy.ignored.contains(source));
        for alarms in self.known.values_mut() {
            alarms.retain(|known| known.cleared.is_none_or(|at| now < at + recovery_delay));
        }
    }

    pub fn views(&self, policy: &AlarmPolicy, recovery_delay: Duration) -> AlarmViews {
        let mut all = AlarmViews::new();
        for (&source, alarms) in &self.known {
            let mut views: Vec<_> =
                alarms.iter().map(|known| known.view(source, policy, recovery_delay)).collect();
            views.sort_by_key(|view| {
                (Reverse((view.level.impact(), view.level)), view.end_condition.deadline())
            });
            all.insert(source, views);
        }
        all
    }

    pub fn save(&self) -> stored::NodeAlarms {
        let save = |alarms: &Vec<KnownAlarm>| alarms.iter().map(KnownAlarm::save).collect();
        self.known.iter().map(|(&source, alarms)| (source.into(), save(alarms))).collect()
    }

    pub fn restore(stored: &stored::NodeAlarms) -> Self {
        let mut alarms = Self::default();
        for (&source, known) in stored {
            alarms.known.insert(source.into(), known.iter().map(KnownAlarm::restore).collect());
        }
        alarms
    }
}

/// A chip's reasons from the node's alarms: one for each code, however many places have it.
pub fn reasons(alarms: &AlarmViews, device: &Device) -> Vec<Reason> {
    let mut reasons = Vec::new();
    for (&source, views) in alarms.iter().filter(|(source, _)| affects(**source, device)) {
        let mut seen = BTreeSet::new();
        for view in views.iter().filter(|view| seen.insert(&view.alarm.code)).take(MAX_REASONS) {
            let places = views.iter().filter(|other| other.alarm.code == view.alarm.code).count();
            reasons.push(view.reason(source, places - 1));
        }
    }
    reasons
}
