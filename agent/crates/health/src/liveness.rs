//! Whether a chip is there and answering.

use std::time::Duration;

use npu_hal::Severity;
use serde::{Deserialize, Serialize};

use super::{ReportedHealth, Cause, Impact, Moment, Reason, Timestamp, Timing, EndCondition};

/// A reason that outlasts its cause by the recovery delay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Latch(Option<Held>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Held {
    since: Timestamp,
    impact: Impact,
    /// Set once the cause has gone.
    until: Option<Moment>,
}

impl Latch {
    fn set(&mut self, impact: Impact, now: Timestamp) {
        let held = self.0.get_or_insert(Held { since: now, impact, until: None });
        (held.impact, held.until) = (held.impact.max(impact), None);
    }

    fn active(&self) -> bool {
        self.0.is_some_and(|held| held.until.is_none())
    }

    fn clear(&mut self, timing: &Timing, now: Timestamp) {
        if let Some(held) = &mut self.0 {
            held.until.get_or_insert(now.at + timing.recovery_delay);
        }
    }

    fn reason(&self, cause: impl FnOnce() -> Cause, end_condition: EndCondition) -> Option<Reason> {
        let Held { since, impact, until } = self.0?;
        Some(Reason {
            cause: cause(),
            impact,
            since,
            end_condition: until.map_or(end_condition, EndCondition::Settles),
        })
    }
}

/// The part that a restart must not forget.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LivenessState {
    lost: Latch,
    missing: Latch,
    silent: Latch,
    unexplained: Latch,
    /// It was reset, and never reported a finished boot.
    pub unbooted: Option<Timestamp>,
    /// Since when it may be off the bus, because a reset of it did not report success.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub off_bus: Option<Moment>,
    boot: Boot,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Boot {
    #[default]
    Over,
    /// The chip has been away, and has not answered since.
    Underway,
    /// It answers, and its links and services are still coming up.
    Until(Moment),
}

impl LivenessState {
    pub fn after_reboot() -> Self {
        Self { boot: Boot::Underway, ..Self::default() }
    }
}

pub struct Liveness {
    pub doubts: LivenessState,
    /// The last answer, or else when the chip became known.
    heard: Timestamp,
    /// For how long since then the agent could not listen.
    excused: Duration,
    answered: bool,
    alarm: Option<Severity>,
    last_error: Option<String>,
    /// When the health call began to say, without a break, that the chip is gone.
    gone_since: Option<Moment>,
    unexplained_before: bool,
}

impl Liveness {
    pub fn new(doubts: LivenessState, now: Timestamp) -> Self {
        Self {
            doubts,
            heard: now,
            excused: Duration::ZERO,
            answered: false,
            alarm: None,
            last_error: None,
            gone_since: None,
            unexplained_before: false,
        }
    }

    fn hear(&mut self, timing: &Timing, now: Timestamp) {
        (self.heard, self.answered, self.last_error) = (now, true, None);
        self.excused = Duration::ZERO;
        self.doubts.silent.clear(timing, now);
        self.doubts.missing.clear(timing, now);
    }

    /// The chip is there, and nothing new is known of its alarm.
    pub fn answered(&mut self, timing: &Timing, now: Timestamp) {
        self.hear(timing, now);
        (self.gone_since, self.doubts.off_bus) = (None, None);
        self.doubts.lost.clear(timing, now);
        if self.doubts.boot == Boot::Underway {
            self.booted(timing, now.at);
        }
    }

    /// Starts the wait for its first answer again.
    pub fn wait_longer(&mut self, now: Timestamp) {
        if self.is_unchecked() {
            (self.heard, self.excused) = (now, Duration::ZERO);
        }
    }

    pub fn is_unchecked(&self) -> bool {
        !self.answered && !self.unreachable()
    }

    pub fn excuse(&mut self, stall: Duration) {
        self.excused += stall;
    }

    /// `explained` says whether some active fault accounts for the alarm.
    pub fn present(
        &mut self,
        alarm: Option<Severity>,
        explained: bool,
        timing: &Timing,
        now: Timestamp,
    ) {
        let first_check = !self.answered;
        self.answered(timing, now);
        self.alarm = alarm;
        let unexplained = !explained && alarm >= Some(Severity::Major);
        // Once may be a fault that cleared between the health call and the codes call. A chip
        // that has never been offered is not offered on that chance.
        if !unexplained {
            self.doubts.unexplained.clear(timing, now);
        } else if self.unexplained_before || first_check {
            self.doubts.unexplained.set(Impact::Withhold, now);
        }
        self.unexplained_before = unexplained;
    }

    pub fn gone(&mut self, timing: &Timing, now: Timestamp) {
        self.hear(timing, now);
        self.doubts.boot = Boot::Underway;
        // Two probes can each report the same instant, and that is not twice.
        let first = *self.gone_since.get_or_insert(now.at);
        let twice = now.at.since(first) >= timing.poll_interval / 2;
        self.doubts.lost.set(if twice { Impact::Evict } else { Impact::Withhold }, now);
    }

    pub fn failed(&mut self, error: String) {
        (self.last_error, self.gone_since) = (Some(error), None);
    }

    pub fn unlisted(&mut self, now: Timestamp) {
        self.doubts.missing.set(Impact::Withhold, now);
        (self.doubts.silent, self.doubts.boot) = (Latch::default(), Boot::Underway);
    }

    pub fn booted(&mut self, timing: &Timing, now: Moment) {
        self.doubts.boot = Boot::Until(now + timing.boot_grace);
    }

    pub fn resetting(&mut self) {
        self.doubts.boot = Boot::Underway;
    }

    pub fn boot_ended(&self) -> Option<Moment> {
        match self.doubts.boot {
            Boot::Until(end) => Some(end),
            _ => None,
        }
    }

    pub fn booting(&self, now: Moment) -> bool {
        match self.doubts.boot {
            Boot::Over => false,
            Boot::Underway => true,
            Boot::Until(end) => now < end,
        }
    }

    pub fn advance(&mut self, timing: &Timing, slow_until: Option<Moment>, now: Timestamp) {
        if self.silent_at(timing, slow_until).is_some_and(|at| now.at >= at) {
            self.doubts.silent.set(Impact::Withhold, now);
        }
        let LivenessState { lost, missing, silent, unexplained, .. } = &mut self.doubts;
        for latch in [lost, missing, silent, unexplained] {
            latch.0.take_if(|held| held.until.is_some_and(|until| now.at >= until));
        }
    }

    /// When the chip's silence will become a reason.
    pub fn silent_at(&self, timing: &Timing, slow_until: Option<Moment>) -> Option<Moment> {
        let at = timing.answer_deadline(self.heard.at + self.excused, slow_until);
        (!self.is_missing() && !self.is_silent()).then_some(at)
    }

    pub fn is_silent(&self) -> bool {
        self.doubts.silent.active()
    }

    pub fn is_missing(&self) -> bool {
        self.doubts.missing.active()
    }

    /// When the driver began to say that the chip is gone, if it still does.
    pub fn lost_since(&self) -> Option<Timestamp> {
        self.doubts.lost.0.filter(|held| held.until.is_none()).map(|held| held.since)
    }

    pub fn unreachable(&self) -> bool {
        self.doubts.lost.active() || self.is_missing() || self.is_silent()
    }

    pub fn answer(&self) -> ReportedHealth {
        match self.alarm {
            _ if !self.answered || self.unreachable() => ReportedHealth::Unknown,
            Some(severity) => ReportedHealth::Alarm(severity),
            None => ReportedHealth::Well,
        }
    }

    pub fn reasons(&self) -> impl Iterator<Item = Reason> + use<> {
        let LivenessState { lost, missing, silent, unexplained, .. } = &self.doubts;
        let gone_for_good =
            EndCondition::Described("ends when the chip is back, or with `npu-agent release`");
        let alarm =
            || Cause::Alarm(self.alarm.map_or(Severity::Major, |it| it.max(Severity::Major)));
        let unchecked = Reason {
            cause: Cause::Unchecked,
            impact: Impact::Withhold,
            since: self.heard,
            end_condition: EndCondition::Answers,
        };
        [
            lost.reason(|| Cause::Lost, EndCondition::Answers),
            missing.reason(|| Cause::Missing, gone_for_good),
            silent.reason(
                || Cause::NoAnswer { last_error: self.last_error.clone() },
                EndCondition::Answers,
            ),
            self.doubts.unbooted.map(|since| Reason {
                cause: Cause::Unbooted,
                impact: Impact::Withhold,
                since,
                end_condition: EndCondition::Described("ends when it does, or with `npu-agent release`"),
            }),
            unexplained.reason(alarm, EndCondition::Clears),
            self.is_unchecked().then_some(unchecked),
        ]
        .into_iter()
        .flatten()
    }
}
