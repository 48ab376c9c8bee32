//! The faults that a chip's driver reports, from events and polls together.
//!
//! An event can start a fault. Only a poll that no longer lists it can end it, so a lost or
//! premature recovery event does no harm.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_hal::{Assertion, FaultCode, FaultEvent, Severity};

use super::catalogue::{BOOT_FINISHED, Catalogue};
use super::{Cause, Impact, Level, Moment, Reason, Stamp, WayOut};

/// Twice what the driver can list. As many again may be harmful ones, so that a flood of harmless
/// codes cannot hide them.
const MAX_FAULTS: usize = 256;

#[derive(Default)]
pub struct Faults {
    known: BTreeMap<FaultCode, Fault>,
    /// The alarm and the codes of the last poll that gave both.
    last_poll: (Option<Severity>, Vec<FaultCode>),
}

struct Fault {
    since: Stamp,
    evidence: Evidence,
    driver_text: String,
    /// When a poll first left it out.
    cleared: Option<Moment>,
    /// Its event came after the last poll, so the next one may have been under way already.
    just_raised: bool,
}

/// How bad the driver thinks a fault is, for codes that the table lacks.
#[derive(Clone, Copy)]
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
    fn level(self) -> Level {
        match self {
            Self::Event(it) | Self::SoleAlarm(it) if it >= Severity::Major => Level::Separate,
            Self::SharedAlarm(it) if it >= Severity::Major => Level::PreSeparate,
            _ => Level::NotHandle,
        }
    }
}

impl Faults {
    fn raise(
        &mut self,
        code: FaultCode,
        evidence: Evidence,
        table: &Catalogue,
        now: Stamp,
    ) -> Option<&mut Fault> {
        let harmless = table.level(code).unwrap_or(evidence.level()).impact() == Impact::Report;
        let full = self.known.len() >= if harmless { MAX_FAULTS } else { 2 * MAX_FAULTS };
        if code == BOOT_FINISHED || full && !self.known.contains_key(&code) {
            return None;
        }
        let new = || Fault {
            since: now,
            evidence,
            driver_text: String::new(),
            cleared: None,
            just_raised: false,
        };
        let fault = self.known.entry(code).or_insert_with(new);
        fault.cleared = None;
        fault.evidence = match (fault.evidence, evidence) {
            (known @ Evidence::Event(_), Evidence::SoleAlarm(_) | Evidence::SharedAlarm(_))
            | (known @ Evidence::SoleAlarm(_), Evidence::SharedAlarm(_)) => known,
            _ => evidence,
        };
        Some(fault)
    }

    pub fn event(&mut self, event: FaultEvent, table: &Catalogue, now: Stamp) {
        let fault = match event.assertion {
            Assertion::Recovered => self.known.get_mut(&event.code),
            _ => self.raise(event.code, Evidence::Event(event.severity), table, now),
        };
        if let Some(fault) = fault {
            fault.just_raised = event.assertion == Assertion::Raised;
            fault.driver_text = event.text;
        }
    }

    pub fn polled(
        &mut self,
        codes: &[FaultCode],
        alarm: Option<Severity>,
        table: &Catalogue,
        now: Stamp,
    ) {
        for (code, fault) in &mut self.known {
            if !std::mem::take(&mut fault.just_raised) && !codes.contains(code) {
                fault.cleared.get_or_insert(now.at);
            }
        }
        let poll = (alarm, codes.to_vec());
        let repeated = std::mem::replace(&mut self.last_poll, poll) == self.last_poll;
        let severity = alarm.unwrap_or(Severity::Warning);
        let evidence = match codes {
            [_] if repeated => Evidence::SoleAlarm(severity),
            _ => Evidence::SharedAlarm(severity),
        };
        for code in codes {
            self.raise(*code, evidence, table, now);
        }
    }

    /// Whether listed faults account for an alarm. They do not if it has grown since they were read.
    pub fn explain(&self, alarm: Option<Severity>) -> bool {
        !self.last_poll.1.is_empty() && alarm <= self.last_poll.0
    }

    pub fn expire(&mut self, delay: Duration, now: Moment) {
        self.known.retain(|_, fault| fault.cleared.is_none_or(|cleared| now < cleared + delay));
    }

    pub fn reasons(&self, table: &Catalogue, delay: Duration) -> impl Iterator<Item = Reason> {
        self.known.iter().map(move |(&code, fault)| {
            let level = table.level(code).unwrap_or(fault.evidence.level());
            let meaning = match (table.meaning(code), fault.driver_text.as_str()) {
                (Some(meaning), _) => meaning,
                (None, "") => "no description is known",
                (None, text) => text,
            };
            Reason {
                cause: Cause::Fault { code, level, meaning: meaning.to_owned() },
                impact: level.impact(),
                since: fault.since,
                way_out: fault.cleared.map_or(WayOut::Clears, |at| WayOut::Settles(at + delay)),
            }
        })
    }
}
