//! Whether a chip is there and answering.

use std::time::Duration;

use npu_agent_model::{
    Cause, Confirmation, EndCondition, Impact, Moment, Reason, ReportedHealth, Timestamp, Timing,
};
use npu_agent_state::health as stored;
use npu_hal::Severity;

/// A finding that stays in force for the recovery delay after its cause has gone.
#[derive(Clone, Copy, Default)]
struct Latch(Option<Latched>);

#[derive(Clone, Copy)]
struct Latched {
    since: Timestamp,
    impact: Impact,
    /// Set once the cause has gone.
    until: Option<Moment>,
}

impl Latch {
    fn set(&mut self, impact: Impact, now: Timestamp) {
        let latched = self.0.get_or_insert(Latched { since: now, impact, until: None });
        latched.impact = latched.impact.max(impact);
        latched.until = None;
    }

    /// When the cause began, if it has not gone.
    fn active_since(&self) -> Option<Timestamp> {
        self.0.filter(|latched| latched.until.is_none()).map(|latched| latched.since)
    }

    fn clear(&mut self, timing: &Timing, now: Moment) {
        if let Some(latched) = &mut self.0 {
            latched.until.get_or_insert(now + timing.recovery_delay);
        }
    }

    fn expire(&mut self, now: Moment) {
        self.0.take_if(|latched| latched.until.is_some_and(|until| now >= until));
    }

    fn reason(&self, cause: Cause, while_active: EndCondition) -> Option<Reason> {
        let Latched { since, impact, until } = self.0?;
        let end_condition = until.map_or(while_active, EndCondition::Settles);
        Some(Reason { cause, impact, since, end_condition })
    }

    fn save(self) -> Option<stored::Latch> {
        let Latched { since, impact, until } = self.0?;
        Some(stored::Latch { since: since.into(), impact: impact.into(), until })
    }

    fn restore(stored: Option<stored::Latch>) -> Self {
        Self(stored.map(|stored::Latch { since, impact, until }| Latched {
            since: since.into(),
            impact: impact.into(),
            until,
        }))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Boot {
    Over,
    /// The chip has been away, and has not answered since.
    Underway,
    /// The chip answers, and its links and services may be starting until this time.
    Until(Moment),
}

pub struct Liveness {
    /// The driver says that the chip is gone.
    lost: Latch,
    /// The driver does not list the chip.
    missing: Latch,
    /// The chip has not answered within the time-out.
    silent: Latch,
    /// The chip has a major alarm that none of its faults accounts for.
    unexplained: Latch,
    boot: Boot,
    /// The time of the last answer or, before any, when the chip became known.
    last_answer: Timestamp,
    /// For how long since then the agent itself was not running.
    stalled: Duration,
    has_answered: bool,
    alarm: Option<Severity>,
    last_error: Option<String>,
    /// When the health call began to say, without a break, that the chip is gone.
    gone_since: Option<Moment>,
    /// When it last said so, not counting the first time.
    gone_confirmed: Option<Moment>,
    unexplained_in_last_poll: bool,
}

impl Liveness {
    pub fn restore(stored: &stored::LivenessState, now: Timestamp) -> Self {
        Self {
            lost: Latch::restore(stored.lost),
            missing: Latch::restore(stored.missing),
            silent: Latch::restore(stored.silent),
            unexplained: Latch::restore(stored.unexplained),
            boot: match stored.boot {
                stored::Boot::Over => Boot::Over,
                stored::Boot::Underway => Boot::Underway,
                stored::Boot::Until(end) => Boot::Until(end),
            },
            last_answer: now,
            stalled: Duration::ZERO,
            has_answered: false,
            alarm: None,
            last_error: None,
            gone_since: None,
            gone_confirmed: None,
            unexplained_in_last_poll: false,
        }
    }

    pub fn save(&self, stored: &mut stored::LivenessState) {
        stored.lost = self.lost.save();
        stored.missing = self.missing.save();
        stored.silent = self.silent.save();
        stored.unexplained = self.unexplained.save();
        stored.boot = match self.boot {
            Boot::Over => stored::Boot::Over,
            Boot::Underway => stored::Boot::Underway,
            Boot::Until(end) => stored::Boot::Until(end),
        };
    }

    /// The driver has said something about the chip, even if only that it is gone.
    fn record_answer(&mut self, timing: &Timing, now: Timestamp) {
        self.last_answer = now;
        self.has_answered = true;
        self.last_error = None;
        self.stalled = Duration::ZERO;
        self.silent.clear(timing, now.at);
        self.missing.clear(timing, now.at);
    }

    /// The chip is there, and nothing new is known about its alarm.
    pub fn answered(&mut self, timing: &Timing, now: Timestamp) {
        self.record_answer(timing, now);
        self.gone_since = None;
        self.lost.clear(timing, now.at);
        if self.boot == Boot::Underway {
            self.booted(timing, now.at);
        }
    }

    /// Starts the wait for the chip's first answer again, if that has not come.
    pub fn restart_first_wait(&mut self, now: Timestamp) {
        if self.is_unchecked() {
            self.last_answer = now;
            self.stalled = Duration::ZERO;
        }
    }

    /// Nobody is asking the chip. Its silence does not count, and it may come back from a boot.
    pub fn suspend(&mut self, now: Timestamp) {
        self.last_answer = now;
        self.stalled = Duration::ZERO;
        self.has_answered = false;
        self.gone_since = None;
        self.boot = Boot::Underway;
    }

    pub fn is_unchecked(&self) -> bool {
        !self.has_answered && !self.is_unreachable()
    }

    /// Time in which the agent did not run does not count as the chip's silence.
    pub fn discount_stall(&mut self, stall: Duration) {
        self.stalled += stall;
    }

    /// `explained` says whether some active fault accounts for the alarm.
    pub fn present(
        &mut self,
        alarm: Option<Severity>,
        explained: bool,
        timing: &Timing,
        now: Timestamp,
    ) {
        let first_check = !self.has_answered;
        self.answered(timing, now);
        self.alarm = alarm;
        let unexplained = !explained && alarm >= Some(Severity::Major);
        // One such poll may be a fault that cleared between the health call and the codes call, so
        // it takes two. The first poll alone is enough, since the chip has not been offered yet.
        if !unexplained {
            self.unexplained.clear(timing, now.at);
        } else if self.unexplained_in_last_poll || first_check {
            self.unexplained.set(Impact::Withhold, now);
        }
        self.unexplained_in_last_poll = unexplained;
    }

    pub fn gone(&mut self, timing: &Timing, now: Timestamp) {
        self.record_answer(timing, now);
        self.boot = Boot::Underway;
        // Work must leave only after a second report. Two probes can report the same instant, so
        // the two must be some time apart.
        let first_report = *self.gone_since.get_or_insert(now.at);
        let confirmed = now.at.since(first_report) >= timing.intervals().confirm_lost;
        self.gone_confirmed = confirmed.then_some(now.at);
        self.lost.set(if confirmed { Impact::Evict } else { Impact::Withhold }, now);
    }

    pub fn failed(&mut self, error: String) {
        self.last_error = Some(error);
        self.gone_since = None;
    }

    pub fn unlisted(&mut self, now: Timestamp) {
        self.missing.set(Impact::Withhold, now);
        self.silent = Latch::default();
        self.boot = Boot::Underway;
    }

    pub fn booted(&mut self, timing: &Timing, now: Moment) {
        self.boot = Boot::Until(now + timing.boot_grace);
    }

    pub fn resetting(&mut self) {
        self.boot = Boot::Underway;
    }

    /// When the grace period of the last boot ends or ended.
    pub fn boot_grace_end(&self) -> Option<Moment> {
        match self.boot {
            Boot::Until(end) => Some(end),
            _ => None,
        }
    }

    pub fn is_booting(&self, now: Moment) -> bool {
        match self.boot {
            Boot::Over => false,
            Boot::Underway => true,
            Boot::Until(end) => now < end,
        }
    }

    pub fn advance(&mut self, timing: &Timing, slow_until: Option<Moment>, now: Timestamp) {
        if self.silent_at(timing, slow_until).is_some_and(|deadline| now.at >= deadline) {
            self.silent.set(Impact::Withhold, now);
        }
        for latch in [&mut self.lost, &mut self.missing, &mut self.silent, &mut self.unexplained] {
            latch.expire(now.at);
        }
    }

    /// When the chip's silence will become a reason.
    pub fn silent_at(&self, timing: &Timing, slow_until: Option<Moment>) -> Option<Moment> {
        let deadline = timing.answer_deadline(self.last_answer.at + self.stalled, slow_until);
        (!self.is_missing() && !self.is_silent()).then_some(deadline)
    }

    pub fn is_silent(&self) -> bool {
        self.silent.active_since().is_some()
    }

    pub fn is_missing(&self) -> bool {
        self.missing.active_since().is_some()
    }

    /// When the driver began to say that the chip is gone, if it still does.
    pub fn lost_since(&self) -> Option<Timestamp> {
        self.lost.active_since()
    }

    /// The caller must judge whether the time of the report is recent.
    pub fn lost_confirmation(&self) -> Confirmation {
        match self.lost_since() {
            Some(_) => self.gone_confirmed.map_or(Confirmation::Stale, Confirmation::At),
            None => Confirmation::Cleared,
        }
    }

    pub fn is_unreachable(&self) -> bool {
        self.lost_since().is_some() || self.is_missing() || self.is_silent()
    }

    pub fn reported(&self) -> ReportedHealth {
        if !self.has_answered || self.is_unreachable() {
            return ReportedHealth::Unknown;
        }
        self.alarm.map_or(ReportedHealth::Well, ReportedHealth::Alarm)
    }

    pub fn reasons(&self) -> impl Iterator<Item = Reason> + use<> {
        let back_or_released =
            EndCondition::Described("ends when the chip is back, or with `npu-agent release`");
        let severity = self.alarm.map_or(Severity::Major, |alarm| alarm.max(Severity::Major));
        let no_answer = Cause::NoAnswer { last_error: self.last_error.clone() };
        let unchecked = Reason {
            cause: Cause::Unchecked,
            impact: Impact::Withhold,
            since: self.last_answer,
            end_condition: EndCondition::Answers,
        };
        let reasons = [
            self.lost.reason(Cause::Lost, EndCondition::Answers),
            self.missing.reason(Cause::Missing, back_or_released),
            self.silent.reason(no_answer, EndCondition::Answers),
            self.unexplained.reason(Cause::Alarm(severity), EndCondition::Clears),
            self.is_unchecked().then_some(unchecked),
        ];
        reasons.into_iter().flatten()
    }
}
