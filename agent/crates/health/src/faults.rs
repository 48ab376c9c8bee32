//! The faults that a chip's driver reports, from events and polls together.
//!
//! An event can start a fault. Only a poll that no longer lists it can end it, so a lost or
//! premature recovery event does no harm.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_hal::{Assertion, FaultCode, FaultEvent, Severity};
use serde::{Deserialize, Serialize};

use super::policy::{BOOT_FINISHED, LINK_DOWN};
use super::{Cause, Impact, Level, Moment, Policy, Reason, Timestamp, EndCondition};

/// Twice what the driver can list. As many again may be harmful ones, so that a flood of harmless
/// codes cannot hide them.
const MAX_FAULTS: usize = 256;

/// This HBM error also trips the cores that read the bad page. An operator who gives it a duration
/// rule means to ride it out, so those echoes must not kill the job instead.
const HBM_ERROR: FaultCode = FaultCode(0x80E0_1801);
const ECHOES: [FaultCode; 2] = [FaultCode(0x80C9_8009), FaultCode(0x80CB_8009)];
const ECHO_WINDOW: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Faults {
    known: BTreeMap<FaultCode, Fault>,
    /// The alarm and the codes of the last poll that gave both.
    last_poll: (Option<Severity>, Vec<FaultCode>),
    /// Where the link can be read apart from the driver's list, which may leave it out.
    link_up: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Fault {
    since: Timestamp,
    evidence: Evidence,
    driver_text: String,
    /// When a poll first left it out.
    cleared: Option<Moment>,
    last_event: Option<Assertion>,
    /// Its event came after the last poll, so the next one may have been under way already.
    just_raised: bool,
    occurrence: Occurrence,
}

/// One unbroken stretch of a fault, which counts once however it is seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Occurrence {
    pub began: Moment,
    /// It began while the chip was booting, so it counts towards no rule.
    pub excused: bool,
    pub counted: bool,
    /// It has been held against the chip as a harmful fault.
    pub charged: bool,
    echo: bool,
}

/// How bad the driver thinks a fault is, for codes that the table lacks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Evidence {
    /// An event said so.
    Event(Severity),
    /// The chip's alarm, in two polls running that listed only this fault. One is not enough: the
    /// alarm is read before the codes, so it may be that of a fault that has just gone.
    SoleAlarm(Severity),
    /// The chip's alarm, which may be another fault's.
    SharedAlarm(Severity),
}

impl Evidence {
    fn level(self, code: FaultCode, policy: &Policy) -> Level {
        policy.level(code).unwrap_or(match self {
            Self::Event(it) | Self::SoleAlarm(it) if it >= Severity::Major => Level::Separate,
            Self::SharedAlarm(it) if it >= Severity::Major => Level::PreSeparate,
            _ => Level::NotHandle,
        })
    }
}

impl Occurrence {
    /// Whether it may yet turn out to be an echo.
    fn in_doubt(&self, code: FaultCode, policy: &Policy, now: Moment) -> bool {
        ECHOES.contains(&code)
            && policy.duration.contains_key(&HBM_ERROR)
            && now <= self.began + ECHO_WINDOW
    }
}

impl Faults {
    fn raise(
        &mut self,
        code: FaultCode,
        evidence: Evidence,
        anew: bool,
        policy: &Policy,
        now: Timestamp,
    ) -> Option<&mut Fault> {
        let harmless = evidence.level(code, policy).impact() == Impact::Report;
        let full = self.known.len() >= if harmless { MAX_FAULTS } else { 2 * MAX_FAULTS };
        if code == BOOT_FINISHED || full && !self.known.contains_key(&code) {
            return None;
        }
        let occurrence = Occurrence { began: now.at, ..Occurrence::default() };
        let fault = self.known.entry(code).or_insert_with(|| Fault {
            since: now,
            evidence,
            driver_text: String::new(),
            cleared: None,
            last_event: None,
            just_raised: false,
            occurrence,
        });
        if fault.cleared.take().is_some() || anew {
            (fault.occurrence, fault.last_event) = (occurrence, None);
        }
        fault.evidence = match (fault.evidence, evidence) {
            (known @ Evidence::Event(_), Evidence::SoleAlarm(_) | Evidence::SharedAlarm(_))
            | (known @ Evidence::SoleAlarm(_), Evidence::SharedAlarm(_)) => known,
            _ => evidence,
        };
        Some(fault)
    }

    pub fn event(&mut self, event: FaultEvent, policy: &Policy, now: Timestamp) {
        let FaultEvent { code, assertion, severity, text } = event;
        if let Some(up) =
            self.link_up.as_mut().filter(|_| code == LINK_DOWN && assertion != Assertion::OneOff)
        {
            *up = assertion == Assertion::Recovered;
        }
        let last_event = self.known.get(&code).and_then(|fault| fault.last_event);
        let anew = matches!(last_event, Some(Assertion::Recovered | Assertion::OneOff));
        let fault = match assertion {
            Assertion::Recovered => self.known.get_mut(&code),
            _ => self.raise(code, Evidence::Event(severity), anew, policy, now),
        };
        if let Some(fault) = fault {
            (fault.last_event, fault.just_raised) =
                (Some(assertion), assertion == Assertion::Raised);
            self.describe(code, text);
        }
    }

    pub fn describe(&mut self, code: FaultCode, text: String) {
        if let Some(fault) = self.known.get_mut(&code).filter(|fault| fault.driver_text.is_empty())
        {
            fault.driver_text = text;
        }
    }

    /// A poll that is read late must not make a short fault look long.
    pub fn excuse(&mut self, stall: Duration) {
        for occurrence in self.known.values_mut().map(|fault| &mut fault.occurrence) {
            occurrence.began = occurrence.began + stall;
        }
    }

    pub fn link(&mut self, up: Option<bool>) {
        self.link_up = up;
    }

    /// A poll that is not `complete` lacks the faults of the card's controller. Those send no event,
    /// so it can end only a fault that came by one.
    pub fn polled(
        &mut self,
        mut codes: Vec<FaultCode>,
        alarm: Option<Severity>,
        complete: bool,
        policy: &Policy,
        now: Timestamp,
    ) {
        let repeated =
            std::mem::replace(&mut self.last_poll, (alarm, codes.clone())) == self.last_poll;
        let severity = alarm.unwrap_or(Severity::Warning);
        let evidence = match codes[..] {
            [_] if repeated => Evidence::SoleAlarm(severity),
            _ => Evidence::SharedAlarm(severity),
        };
        codes.extend((self.link_up == Some(false)).then_some(LINK_DOWN));
        for (code, fault) in &mut self.known {
            let covered = complete || matches!(fault.evidence, Evidence::Event(_));
            if !std::mem::take(&mut fault.just_raised) && covered && !codes.contains(code) {
                fault.cleared.get_or_insert(now.at);
            }
        }
        for code in codes {
            self.raise(code, evidence, false, policy, now);
        }
    }

    /// Whether listed faults account for an alarm. They do not if it has grown since they were read.
    pub fn explain(&self, alarm: Option<Severity>) -> bool {
        !self.last_poll.1.is_empty() && alarm <= self.last_poll.0
    }

    pub fn any(&self) -> bool {
        !self.known.is_empty()
    }

    pub fn is_active(&self, code: FaultCode) -> bool {
        self.known.get(&code).is_some_and(|fault| fault.cleared.is_none())
    }

    /// Each occurrence that is ready to be judged, with its code, its level and whether it goes on.
    pub fn occurrences(
        &mut self,
        policy: &Policy,
        now: Moment,
    ) -> Vec<(FaultCode, Level, bool, &mut Occurrence)> {
        let source =
            self.known.get(&HBM_ERROR).filter(|_| policy.duration.contains_key(&HBM_ERROR));
        let source = source.map(|fault| fault.occurrence.began);
        let ready = self.known.iter_mut().filter_map(|(&code, fault)| {
            let it = &mut fault.occurrence;
            let near = |at: Moment| at.since(it.began).max(it.began.since(at)) <= ECHO_WINDOW;
            it.echo |= ECHOES.contains(&code) && source.is_some_and(near);
            let ready = !it.echo && !it.in_doubt(code, policy, now);
            ready.then(|| (code, fault.evidence.level(code, policy), fault.cleared.is_none(), it))
        });
        ready.collect()
    }

    pub fn expire(&mut self, delay: Duration, now: Moment) {
        self.known.retain(|_, fault| fault.cleared.is_none_or(|cleared| now < cleared + delay));
    }

    pub fn reasons(
        &self,
        policy: &Policy,
        delay: Duration,
        now: Moment,
    ) -> impl Iterator<Item = Reason> {
        self.known.iter().map(move |(&code, fault)| {
            let level = if fault.occurrence.echo {
                Level::NotHandle
            } else {
                fault.evidence.level(code, policy)
            };
            let meaning = match (policy.meaning(code), fault.driver_text.as_str()) {
                (Some(meaning), _) => meaning,
                (None, "") => "no description is known",
                (None, text) => text,
            };
            let limit = if fault.occurrence.in_doubt(code, policy, now) {
                Impact::Withhold
            } else {
                Impact::Evict
            };
            Reason {
                cause: Cause::Fault { code, level, meaning: meaning.to_owned() },
                impact: policy.impact(code, level).min(limit),
                since: fault.since,
                end_condition: fault.cleared.map_or(EndCondition::Clears, |at| EndCondition::Settles(at + delay)),
            }
        })
    }
}
