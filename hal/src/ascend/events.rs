//! The fault callback. It has no user-data pointer, hence the static.
#![allow(unsafe_code)]

use std::sync::{PoisonError, RwLock};

use super::abi;
use super::binding::{Dcmi, text};
use crate::{Assertion, Error, ErrorKind, EventSink, FaultCode, FaultEvent, Severity, Slot};

static SINK: RwLock<Option<EventSink>> = RwLock::new(None);

pub fn subscribe(dcmi: &Dcmi, sink: EventSink) -> Result<(), Error> {
    let current = || SINK.write().unwrap_or_else(PoisonError::into_inner);
    // The first event can arrive before the call returns.
    match &mut *current() {
        Some(_) => return Err(Error::new(ErrorKind::Failed, "subscribe", "once per process")),
        free => *free = Some(sink),
    }
    dcmi.subscribe(handle).inspect_err(|_| *current() = None)
}

/// Converts a level on the scale that events and the health call share. A level beyond the scale
/// counts as the most severe.
pub fn severity(raw: u32) -> Severity {
    match raw {
        0 => Severity::Warning,
        1 => Severity::Minor,
        2 => Severity::Major,
        _ => Severity::Critical,
    }
}

unsafe extern "C" fn handle(event: *mut abi::Event) {
    let sink = SINK.read().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the library passes null or an event that is valid until we return.
    let (Some(event), Some(sink)) = (unsafe { event.as_ref() }, sink.as_ref()) else { return };
    let fault = &event.fault;
    if event.kind != abi::EVENT_FAULT || fault.event_id == 0 {
        return;
    }
    let assertion = match fault.assertion {
        0 => Assertion::Recovered,
        1 => Assertion::Raised,
        2 => Assertion::OneOff,
        _ => return,
    };
    let event = FaultEvent {
        code: FaultCode(fault.event_id.into()),
        assertion,
        severity: severity(fault.severity.into()),
        text: text(&fault.name),
    };
    sink(Slot(fault.logical_id.into()), event);
}
