//! The faults that a chip's driver reports, from events and polls together.
//!
//! An event can start a fault. Only a poll that no longer lists it can end it, so a lost or
//! premature recovery event does no harm.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_agent_model::{
    BOOT_FINISHED, Cause, Confirmation, EndCondition, Impact, LINK_DOWN, Level, Moment, Policy,
    Reason, Timestamp,
};
use npu_agent_state::health as stored;
use npu_hal::{Assertion, FaultCode, FaultEvent, Severity};

/// Twice what the driver can list. Harmful faults may take as many places again, so that a flood
/// of harmless codes cannot crowd them out.
const MAX_FAULTS: usize = 256;

/// This HBM error also causes faults in the cores that read the bad page. An operator who gives it
/// a duration rule wants jobs to survive it, so those side effects must not evict them either.
const HBM_ERROR: FaultCode = FaultCode(0x80E0_1801);
const HBM_SIDE_EFFECTS: [FaultCode; 2] = [FaultCode(0x80C9_8009), FaultCode(0x80CB_8009)];
/// A core's fault is a side effect if it begins within this time before or after the HBM error.
const SIDE_EFFECT_WINDOW: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Faults {
    known: BTreeMap<FaultCode, Fault>,
    /// The alarm and the codes of the last poll that gave both.
    last_poll: (Option<Severity>, Vec<FaultCode>),
    /// The link's state where it can be read directly. The driver's list may lack a link fault.
    link_up: Option<bool>,
}

struct Fault {
    since: Timestamp,
    evidence: Evidence,
    driver_text: String,
    /// When a poll first left it out.
    cleared: Option<Moment>,
    last_event: Option<Assertion>,
    /// When the driver last reported it, unless a recovery event has come since. It is not stored.
    reported: Option<Moment>,
    /// Its event came after the last poll. The next poll may have begun before the fault did, so
    /// that poll cannot clear it.
    just_raised: bool,
    occurrence: Occurrence,
}

/// One unbroken stretch of a fault. It counts once, whether events, polls or both report it.
#[derive(Clone, Copy, Default)]
pub struct Occurrence {
    pub began: Moment,
    /// It began while the chip was booting, so it counts towards no rule.
    pub during_boot: bool,
    pub counted: bool,
    /// It has been passed to the rule for repeat offenders.
    pub recorded_as_harmful: bool,
    side_effect: bool,
}

/// An occurrence that the rules can be applied to.
pub struct GradedOccurrence<'a> {
    pub code: FaultCode,
    pub level: Level,
    pub active: bool,
    pub occurrence: &'a mut Occurrence,
}

/// The driver's severity for a fault. It grades the codes that the policy does not list.
#[derive(Clone, Copy)]
enum Evidence {
    Event(Severity),
    /// The chip's alarm in two consecutive polls that listed only this fault. One poll is not
    /// enough: the alarm is read before the codes, so it may belong to a fault that has just gone.
    SoleAlarm(Severity),
    /// The chip's alarm, which may belong to another fault.
    SharedAlarm(Severity),
}

impl Evidence {
    fn level(self, code: FaultCode, policy: &Policy) -> Level {
        policy.level(code).unwrap_or(match self {
            Self::Event(severity) | Self::SoleAlarm(severity) if severity >= Severity::Major => {
                Level::Separate
            }
            Self::SharedAlarm(severity) if severity >= Severity::Major => Level::PreSeparate,
            _ => Level::NotHandle,
        })
    }

    /// The newer evidence, unless this is of a more certain kind.
    fn updated(self, newer: Self) -> Self {
        match (self, newer) {
            (Self::Event(_), Self::SoleAlarm(_) | Self::SharedAlarm(_))
            | (Self::SoleAlarm(_), Self::SharedAlarm(_)) => self,
            _ => newer,
        }
    }
}

impl Occurrence {
    /// Whether an HBM error may still arrive and show that this is its side effect.
    fn may_be_side_effect(&self, code: FaultCode, policy: &Policy, now: Moment) -> bool {
        HBM_SIDE_EFFECTS.contains(&code)
            && policy.duration.contains_key(&HBM_ERROR)
            && now <= self.began + SIDE_EFFECT_WINDOW
    }
}

impl Faults {
    /// Returns `None` for a code that is not a fault, or that there is no room for.
    fn raise(
        &mut self,
        code: FaultCode,
        evidence: Evidence,
        new_occurrence: bool,
        policy: &Policy,
        now: Timestamp,
    ) -> Option<&mut Fault> {
        let harmless = evidence.level(code, policy).impact() == Impact::Report;
        let limit = if harmless { MAX_FAULTS } else { 2 * MAX_FAULTS };
        let no_room = self.known.len() >= limit && !self.known.contains_key(&code);
        if code == BOOT_FINISHED || no_room {
            return None;
        }
        let occurrence = Occurrence { began: now.at, ..Occurrence::default() };
        let fault = self.known.entry(code).or_insert_with(|| Fault {
            since: now,
            evidence,
            driver_text: String::new(),
            cleared: None,
            last_event: None,
            reported: None,
            just_raised: false,
            occurrence,
        });
        let had_cleared = fault.cleared.take().is_some();
        if had_cleared || new_occurrence {
            fault.occurrence = occurrence;
            fault.last_event = None;
        }
        fault.evidence = fault.evidence.updated(evidence);
        fault.reported = Some(now.at);
        Some(fault)
    }

    pub fn event(&mut self, event: &FaultEvent, policy: &Policy, now: Timestamp) {
        let (code, assertion) = (event.code, event.assertion);
        if code == LINK_DOWN && assertion != Assertion::OneOff && self.link_up.is_some() {
            self.link_up = Some(assertion == Assertion::Recovered);
        }
        let last_event = self.known.get(&code).and_then(|fault| fault.last_event);
        let new_occurrence = matches!(last_event, Some(Assertion::Recovered | Assertion::OneOff));
        let fault = match assertion {
            Assertion::Recovered => self.known.get_mut(&code),
            _ => self.raise(code, Evidence::Event(event.severity), new_occurrence, policy, now),
        };
        if let Some(fault) = fault {
            fault.last_event = Some(assertion);
            fault.just_raised = assertion == Assertion::Raised;
            if assertion == Assertion::Recovered {
                fault.reported = None;
            }
            self.describe(code, &event.text);
        }
    }

    /// Keeps the first text that the driver gives for a fault.
    pub fn describe(&mut self, code: FaultCode, text: &str) {
        if let Some(fault) = self.known.get_mut(&code)
            && fault.driver_text.is_empty()
        {
            text.clone_into(&mut fault.driver_text);
        }
    }

    /// A poll that the agent reads late must not make a short fault look long.
    pub fn discount_stall(&mut self, stall: Duration) {
        for fault in self.known.values_mut() {
            fault.occurrence.began = fault.occurrence.began + stall;
        }
    }

    pub fn set_link(&mut self, up: Option<bool>) {
        self.link_up = up;
    }

    /// A poll that is not `complete` lacks the faults of the card's controller. Those send no
    /// events, so such a poll can only end a fault that an event reported.
    pub fn polled(
        &mut self,
        mut codes: Vec<FaultCode>,
        alarm: Option<Severity>,
        complete: bool,
        policy: &Policy,
        now: Timestamp,
    ) {
        let this_poll = (alarm, codes.clone());
        let repeated = self.last_poll == this_poll;
        self.last_poll = this_poll;
        let severity = alarm.unwrap_or(Severity::Warning);
        let evidence = if repeated && codes.len() == 1 {
            Evidence::SoleAlarm(severity)
        } else {
            Evidence::SharedAlarm(severity)
        };
        if self.link_up == Some(false) {
            codes.push(LINK_DOWN);
        }
        for (code, fault) in &mut self.known {
            let covered = complete || matches!(fault.evidence, Evidence::Event(_));
            if covered && !fault.just_raised && !codes.contains(code) {
                fault.cleared.get_or_insert(now.at);
            }
            fault.just_raised = false;
        }
        for code in codes {
            self.raise(code, evidence, false, policy, now);
        }
    }

    /// Whether listed faults account for an alarm. They do not if it has risen since they were read.
    pub fn explain(&self, alarm: Option<Severity>) -> bool {
        let (last_alarm, last_codes) = &self.last_poll;
        !last_codes.is_empty() && alarm <= *last_alarm
    }

    pub fn is_active(&self, code: FaultCode) -> bool {
        self.known.get(&code).is_some_and(|fault| fault.cleared.is_none())
    }

    /// The caller must judge whether the time of the report is recent.
    pub fn confirmation(&self, code: FaultCode) -> Confirmation {
        let Some(fault) = self.known.get(&code).filter(|fault| fault.cleared.is_none()) else {
            return Confirmation::Cleared;
        };
        match (fault.reported, fault.last_event) {
            (Some(at), _) => Confirmation::At(at),
            (None, Some(Assertion::Recovered)) => Confirmation::Cleared,
            (None, _) => Confirmation::Stale,
        }
    }

    /// Every occurrence, except those that are or may yet prove to be side effects of an HBM error.
    pub fn occurrences(&mut self, policy: &Policy, now: Moment) -> Vec<GradedOccurrence<'_>> {
        let hbm_error =
            self.known.get(&HBM_ERROR).filter(|_| policy.duration.contains_key(&HBM_ERROR));
        let hbm_error_began = hbm_error.map(|fault| fault.occurrence.began);
        let mut graded = Vec::new();
        for (&code, fault) in &mut self.known {
            let occurrence = &mut fault.occurrence;
            if let Some(began) = hbm_error_began.filter(|_| HBM_SIDE_EFFECTS.contains(&code)) {
                let apart = began.since(occurrence.began).max(occurrence.began.since(began));
                occurrence.side_effect |= apart <= SIDE_EFFECT_WINDOW;
            }
            if !occurrence.side_effect && !occurrence.may_be_side_effect(code, policy, now) {
                let (level, active) = (fault.evidence.level(code, policy), fault.cleared.is_none());
                graded.push(GradedOccurrence { code, level, active, occurrence });
            }
        }
        graded
    }

    pub fn expire(&mut self, recovery_delay: Duration, now: Moment) {
        self.known
            .retain(|_, fault| fault.cleared.is_none_or(|cleared| now < cleared + recovery_delay));
    }

    pub fn reasons(
        &self,
        policy: &Policy,
        recovery_delay: Duration,
        now: Moment,
    ) -> impl Iterator<Item = Reason> {
        self.known.iter().map(move |(&code, fault)| {
            let level = if fault.occurrence.side_effect {
                Level::NotHandle
            } else {
                fault.evidence.level(code, policy)
            };
            let meaning =
                policy.best_meaning(code, &fault.driver_text).unwrap_or("no description is known");
            let mut impact = policy.impact(code, level);
            if fault.occurrence.may_be_side_effect(code, policy, now) {
                impact = impact.min(Impact::Withhold);
            }
            Reason {
                cause: Cause::Fault { code, level, meaning: meaning.to_owned() },
                impact,
                since: fault.since,
                end_condition: match fault.cleared {
                    Some(cleared) => EndCondition::Settles(cleared + recovery_delay),
                    None => EndCondition::Clears,
                },
            }
        })
    }

    pub fn save(&self) -> stored::Faults {
        stored::Faults {
            known: self.known.iter().map(|(code, fault)| (*code, fault.save())).collect(),
            last_poll: self.last_poll.clone(),
            link_up: self.link_up,
        }
    }

    pub fn restore(stored: &stored::Faults) -> Self {
        Self {
            known: stored
                .known
                .iter()
                .map(|(code, fault)| (*code, Fault::restore(fault)))
                .collect(),
            last_poll: stored.last_poll.clone(),
            link_up: stored.link_up,
        }
    }
}

impl Fault {
    fn save(&self) -> stored::Fault {
        let Occurrence { began, during_boot, counted, recorded_as_harmful, side_effect } =
            self.occurrence;
        stored::Fault {
            since: self.since.into(),
            evidence: match self.evidence {
                Evidence::Event(severity) => stored::Evidence::Event(severity),
                Evidence::SoleAlarm(severity) => stored::Evidence::SoleAlarm(severity),
                Evidence::SharedAlarm(severity) => stored::Evidence::SharedAlarm(severity),
            },
            driver_text: self.driver_text.clone(),
            cleared: self.cleared,
            last_event: self.last_event,
            just_raised: self.just_raised,
            occurrence: stored::Occurrence {
                began,
                during_boot,
                counted,
                recorded_as_harmful,
                side_effect,
            },
        }
    }

    fn restore(stored: &stored::Fault) -> Self {
        let stored::Occurrence { began, during_boot, counted, recorded_as_harmful, side_effect } =
            stored.occurrence;
        Self {
            since: stored.since.into(),
            evidence: match stored.evidence {
                stored::Evidence::Event(severity) => Evidence::Event(severity),
                stored::Evidence::SoleAlarm(severity) => Evidence::SoleAlarm(severity),
                stored::Evidence::SharedAlarm(severity) => Evidence::SharedAlarm(severity),
            },
            driver_text: stored.driver_text.clone(),
            cleared: stored.cleared,
            last_event: stored.last_event,
            reported: None,
            just_raised: stored.just_raised,
            occurrence: Occurrence {
                began,
                during_boot,
                counted,
                recorded_as_harmful,
                side_effect,
            },
        }
    }
}
