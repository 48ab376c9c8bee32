//! The fault event subscription. A process may have one, served by a detached thread. Past events
//! are not replayed.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::sync::atomic::Ordering;
use std::time::{SystemTime, UNIX_EPOCH};

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use npu_hal::ascend::abi::{self, Plain};
use npu_hal::{Assertion, Severity};

use super::table::Target;
use super::text::{c_text, fault_text};
use super::{Call, Reply};
use crate::machine::EVENTS;
use crate::spec::Family;
use crate::state::{Event, Presence};

const FILTER_EVENT_ID: u64 = 1;
const FILTER_SEVERITY: u64 = 2;

struct Subscription {
    call: Call,
    only: Option<usize>,
    filter: abi::EventFilter,
    handler: abi::EventHandler,
}

pub fn subscribe(
    mut call: Call,
    target: Target,
    filter: abi::EventFilter,
    handler: Option<abi::EventHandler>,
) -> Reply {
    let handler = handler.ok_or(abi::INVALID_PARAMETER)?;
    let table = call.table()?;
    let only = match target {
        Target::Card(-1, -1) | Target::Logical(-1) => None,
        one => Some(table.logical(one)?),
    };
    if call.driver.machine.spec().family == Family::A310 {
        return Err(abi::NOT_SUPPORTED);
    }
    if call.driver.machine.spec().family == Family::A950 {
        read_first_die_id(&call)?;
    }
    // Set before the round trip, because even a refused attempt uses up the one subscription.
    if call.driver.subscribed.swap(true, Ordering::SeqCst) {
        return Err(abi::OCCUPIED);
    }
    call.round_trip(None)?;
    Subscription { call, only, filter, handler }.start().map_err(|_| abi::INNER_ERROR)
}

/// A 950's library reads a die id before it subscribes. If that fails, the process can still
/// subscribe later.
fn read_first_die_id(subscribing: &Call) -> Reply {
    let first = subscribing.table()?.ids[0];
    let state = subscribing.state.clone();
    let mut call = Call { driver: subscribing.driver, name: "dcmiv2_get_device_die_id", state };
    call.chip(Target::Logical(first))?;
    Ok(())
}

pub fn fault_event(
    logical: usize,
    code: u32,
    severity: Severity,
    assertion: Assertion,
) -> abi::Event {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let fault = abi::FaultEvent {
        event_id: code,
        logical_id: logical as u16,
        severity: severity as u8,
        assertion: match assertion {
            Assertion::Recovered => 0,
            Assertion::Raised => 1,
            Assertion::OneOff => 2,
        },
        raised_unix_ms: now.as_millis() as u64,
        name: c_text(&fault_text(code)),
        ..Plain::zeroed()
    };
    abi::Event { fault, ..Plain::zeroed() }
}

impl Subscription {
    fn start(self) -> std::io::Result<()> {
        let path = self.call.driver.machine.dir().join(EVENTS);
        let changes = Inotify::init(InitFlags::IN_CLOEXEC)?;
        changes.add_watch(&path, AddWatchFlags::IN_MODIFY)?;
        let mut log = BufReader::new(File::open(path)?);
        log.seek(SeekFrom::End(0))?;
        let follow = move || {
            let mut line = String::new();
            let mut buffer = abi::Event::zeroed();
            while matches!(changes.read_events(), Ok(_) | Err(Errno::EINTR)) {
                while log.read_line(&mut line).is_ok() && line.ends_with('\n') {
                    if let Ok(event) = serde_json::from_str(&line) {
                        let _ = self.deliver(event, &mut buffer);
                    }
                    line.clear();
                }
            }
        };
        std::thread::Builder::new().name("fault_event_subscribe".into()).spawn(follow)?;
        Ok(())
    }

    fn deliver(&self, event: Event, buffer: &mut abi::Event) -> Reply {
        let (table, state) = (self.call.table()?, self.call.driver.state()?);
        let logical = table.logical_of(event.chip, &state)?;
        let (filter, severity) = (&self.filter, event.severity as u8);
        let wanted = self.only.is_none_or(|only| only == logical)
            && (filter.flags & FILTER_EVENT_ID == 0 || filter.event_id == event.code)
            && (filter.flags & FILTER_SEVERITY == 0 || severity >= filter.severity);
        let presence = state.presence(table.chip(logical, &state)?.physical);
        if !wanted || matches!(presence, Presence::Absent | Presence::Unlisted) {
            return Ok(());
        }
        *buffer = fault_event(logical, event.code, event.severity, event.assertion);
        // SAFETY: the subscriber gave us this function for exactly this.
        unsafe { (self.handler)(buffer) };
        // The real buffer is reused, so a handler that keeps the pointer reads rubbish.
        *buffer = Plain::zeroed();
        Ok(())
    }
}
