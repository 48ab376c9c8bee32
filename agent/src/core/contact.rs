//! Whether a chip is there and answering.

use npu_hal::Severity;

use super::{Answer, Cause, Impact, Moment, Reason, Stamp, Timing, WayOut};

/// A reason that outlasts its cause by the recovery delay.
#[derive(Default)]
struct Latch(Option<Reason>);

impl Latch {
    fn set(&mut self, cause: Cause, impact: Impact, way_out: WayOut, now: Stamp) {
        let (since, impact) =
            self.0.as_ref().map_or((now, impact), |it| (it.since, it.impact.max(impact)));
        self.0 = Some(Reason { cause, impact, since, way_out });
    }

    fn active(&self) -> bool {
        self.0.as_ref().is_some_and(|reason| !matches!(reason.way_out, WayOut::Settles(_)))
    }

    fn clear(&mut self, until: Moment) {
        if self.active()
            && let Some(reason) = &mut self.0
        {
            reason.way_out = WayOut::Settles(until);
        }
    }

    fn expire(&mut self, now: Moment) {
        self.0.take_if(|reason| matches!(reason.way_out, WayOut::Settles(until) if now >= until));
    }
}

pub struct Contact {
    /// The last answer, or else when the chip became known.
    heard: Stamp,
    answered: bool,
    alarm: Option<Severity>,
    last_error: Option<String>,
    /// When the health call began to say, without a break, that the chip is gone.
    gone_since: Option<Moment>,
    alarm_was_unexplained: bool,
    lost: Latch,
    missing: Latch,
    silent: Latch,
    unexplained: Latch,
}

impl Contact {
    pub fn new(now: Stamp) -> Self {
        Self {
            heard: now,
            answered: false,
            alarm: None,
            last_error: None,
            gone_since: None,
            alarm_was_unexplained: false,
            lost: Latch::default(),
            missing: Latch::default(),
            silent: Latch::default(),
            unexplained: Latch::default(),
        }
    }

    fn hear(&mut self, timing: &Timing, now: Stamp) {
        (self.heard, self.answered, self.last_error) = (now, true, None);
        self.silent.clear(now.at + timing.recovery_delay);
        self.missing.clear(now.at + timing.recovery_delay);
    }

    /// `explained` says whether some active fault accounts for the alarm.
    pub fn present(
        &mut self,
        alarm: Option<Severity>,
        explained: bool,
        timing: &Timing,
        now: Stamp,
    ) {
        let first_check = !self.answered;
        self.hear(timing, now);
        (self.alarm, self.gone_since) = (alarm, None);
        self.lost.clear(now.at + timing.recovery_delay);
        let unexplained = alarm.filter(|alarm| !explained && *alarm >= Severity::Major);
        match unexplained {
            // Once may be a fault that cleared between the health call and the codes call. A chip
            // that has never been offered is not offered on that chance.
            Some(alarm) if self.alarm_was_unexplained || first_check => {
                self.unexplained.set(Cause::Alarm(alarm), Impact::Withhold, WayOut::Clears, now);
            }
            Some(_) => {}
            None => self.unexplained.clear(now.at + timing.recovery_delay),
        }
        self.alarm_was_unexplained = unexplained.is_some();
    }

    pub fn gone(&mut self, timing: &Timing, now: Stamp) {
        self.hear(timing, now);
        // Two probes can each report the same instant, and that is not twice.
        let first = *self.gone_since.get_or_insert(now.at);
        let twice = now.at.since(first) >= timing.poll_interval / 2;
        let impact = if twice { Impact::Evict } else { Impact::Withhold };
        self.lost.set(Cause::Lost, impact, WayOut::Answers, now);
    }

    pub fn failed(&mut self, error: String) {
        (self.last_error, self.gone_since) = (Some(error), None);
    }

    pub fn unlisted(&mut self, now: Stamp) {
        self.missing.set(Cause::Missing, Impact::Withhold, WayOut::Answers, now);
    }

    pub fn advance(&mut self, timing: &Timing, now: Stamp) {
        if self.silent_at(timing).is_some_and(|at| now.at >= at) || self.silent.active() {
            let cause = Cause::NoAnswer { last_error: self.last_error.clone() };
            self.silent.set(cause, Impact::Withhold, WayOut::Answers, now);
        }
        if self.missing.active() {
            self.silent = Latch::default();
        }
        for latch in [&mut self.lost, &mut self.missing, &mut self.silent, &mut self.unexplained] {
            latch.expire(now.at);
        }
    }

    /// When the chip's silence will become a reason.
    pub fn silent_at(&self, timing: &Timing) -> Option<Moment> {
        (!self.missing.active() && !self.silent.active())
            .then(|| self.heard.at + timing.answer_timeout)
    }

    pub fn is_silent(&self) -> bool {
        self.silent.active()
    }

    pub fn unreachable(&self) -> bool {
        self.lost.active() || self.missing.active() || self.silent.active()
    }

    pub fn answer(&self) -> Answer {
        match self.alarm {
            _ if !self.answered || self.unreachable() => Answer::Unknown,
            Some(severity) => Answer::Alarm(severity),
            None => Answer::Well,
        }
    }

    pub fn reasons(&self) -> impl Iterator<Item = Reason> {
        let unchecked = (!self.answered && !self.unreachable()).then_some(Reason {
            cause: Cause::Unchecked,
            impact: Impact::Withhold,
            since: self.heard,
            way_out: WayOut::Answers,
        });
        let latches = [&self.lost, &self.missing, &self.silent, &self.unexplained];
        latches.into_iter().filter_map(|latch| latch.0.clone()).chain(unchecked)
    }
}
