//! What one detector of degradation has found, and the evidence that is shown for it.

use std::time::Duration;

use npu_agent_model::{Cause, Degradation, Moment, Timestamp};
use npu_agent_state::degradation as stored;

use crate::detector::Context;

#[derive(Default)]
pub struct Finding {
    active: Option<Active>,
    /// How often the reason has begun since the chip last proved to be well, if the judge counts.
    pub times: u32,
    /// The links that were seen to work, if the judge tracks them.
    pub working_links: Vec<u8>,
}

struct Active {
    sign: Degradation,
    since: Timestamp,
    /// Only this evidence is stored, so that new figures cause no write.
    first_evidence: String,
    shown_evidence: String,
    /// It waits its turn to be shown, since each change of a reason wakes every output.
    newer_evidence: Option<String>,
    /// `None` from a restart until the next decision.
    clocks: Option<Clocks>,
}

#[derive(Clone, Copy)]
struct Clocks {
    last_seen: Moment,
    last_reading: Moment,
    last_shown: Moment,
}

impl Clocks {
    fn starting(now: Moment) -> Self {
        Self { last_seen: now, last_reading: now, last_shown: now }
    }
}

impl Active {
    fn new(sign: Degradation, since: Timestamp, evidence: String) -> Self {
        Self {
            sign,
            since,
            first_evidence: evidence.clone(),
            shown_evidence: evidence,
            newer_evidence: None,
            clocks: None,
        }
    }

    fn clocks(&mut self, now: Moment) -> &mut Clocks {
        self.clocks.get_or_insert(Clocks::starting(now))
    }
}

impl Finding {
    pub fn is_active(&self) -> bool {
        self.active.is_some()
    }

    pub fn sign(&self) -> Option<Degradation> {
        self.active.as_ref().map(|active| active.sign)
    }

    /// Begins the finding, or confirms it with newer evidence.
    pub fn report(&mut self, sign: Degradation, evidence: String, context: &Context) {
        let now = context.now;
        let active = match self.active.take() {
            Some(active) if active.sign == sign => {
                Active { newer_evidence: Some(evidence), ..active }
            }
            Some(active) => Active::new(sign, active.since, evidence),
            None => Active::new(sign, now, evidence),
        };
        let clocks = self.active.insert(active).clocks(now.at);
        clocks.last_seen = now.at;
        clocks.last_reading = now.at;
    }

    pub fn end(&mut self) {
        self.active = None;
    }

    /// Ends the finding if it has not been confirmed for this long.
    pub fn end_if_unseen_for(&mut self, time: Duration, context: &Context) {
        let now = context.now.at;
        self.active.take_if(|active| now.since(active.clocks(now).last_seen) >= time);
    }

    /// The readings that the judge needs still arrive.
    pub fn note_reading(&mut self, context: &Context) {
        if let Some(active) = &mut self.active {
            active.clocks(context.now.at).last_reading = context.now.at;
        }
    }

    pub(super) fn advance(&mut self, context: &Context) {
        let Some(active) = &mut self.active else { return };
        let (now, intervals) = (context.now.at, context.timing.intervals());
        let Clocks { last_reading, last_shown, .. } = *active.clocks(now);
        if now.since(last_reading) >= intervals.forget_degradation + context.timing.answer_timeout {
            self.end();
        } else if now.since(last_shown) >= intervals.refresh_evidence
            && let Some(evidence) = active.newer_evidence.take()
        {
            active.shown_evidence = evidence;
            active.clocks(now).last_shown = now;
        }
    }

    /// The cause, and when it began.
    pub(super) fn shown(&self) -> Option<(Cause, Timestamp)> {
        let Active { sign, since, shown_evidence, .. } = self.active.as_ref()?;
        Some((Cause::Degraded { sign: *sign, evidence: shown_evidence.clone() }, *since))
    }

    /// `None` for a chip that is well, so that it adds nothing to the state file.
    pub(super) fn save(&self) -> Option<stored::Finding> {
        if self.active.is_none() && self.times == 0 {
            return None;
        }
        Some(stored::Finding {
            active: self.active.as_ref().map(|active| stored::Active {
                sign: active.sign.into(),
                since: active.since.into(),
                evidence: active.first_evidence.clone(),
            }),
            times: self.times,
            working_links: self.working_links.clone(),
        })
    }

    pub(super) fn restore(stored: &stored::Finding) -> Self {
        let stored::Finding { active, times, working_links } = stored.clone();
        let restore = |active: stored::Active| {
            Active::new(active.sign.into(), active.since.into(), active.evidence)
        };
        Self { active: active.map(restore), times, working_links }
    }
}
