//! All that is asked of one chip besides its health.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::time::Instant;

use npu_hal::{FaultCode, Group, Quantity, Slot};

use super::lanes::Lanes;
use crate::core::Observation;

const POLLS_PER_DESCRIPTION: u32 = 60;
const POLLS_TO_RECHECK_LINK: u32 = 5;

pub fn run(lanes: &Lanes, slot: Slot) {
    lanes.roster_sent.wait();
    let (lane, poll) = (&lanes.chips[&slot], lanes.timing.poll_interval);
    let mut groups = lanes.timing.schedule().map(|(group, period)| (group, period, Instant::now()));
    let (mut described, mut description_due) = (None, Instant::now());
    let (mut link, mut explained) = (None, Vec::new());
    loop {
        let mut recheck_link = lane.stirred.swap(false, Ordering::Relaxed);
        // A chip that cannot describe itself may still have processes, which a reset would kill.
        let known = lane.device.get().is_some();
        let wanted = groups.iter_mut().filter(|(group, ..)| known || *group == Group::Processes);
        for (group, period, due) in wanted.filter(|(.., due)| *due <= Instant::now()) {
            let Some(id) = lanes.id(slot) else { break };
            let sample = lane
                .gate
                .pass(|| lanes.stopwatch.time(group.name(), || lanes.backend.sample(slot, *group)));
            if *group == Group::Network {
                // A link is most likely to change again just after it has.
                let before = std::mem::replace(&mut link, sample.get(Quantity::LinkUp));
                recheck_link |= link != before && link == Some(0.0);
            }
            lanes.reporter.report(&Observation::Sample(id, *group, sample), described.is_none());
            *due = lanes.next_tick(*period);
        }
        for (.., due) in
            groups.iter_mut().filter(|(group, ..)| *group == Group::Network && recheck_link)
        {
            *due = (Instant::now() + poll * POLLS_TO_RECHECK_LINK).min(*due);
        }
        explain_codes(lanes, slot, &mut explained);
        if known
            && (lane.outdated.swap(false, Ordering::Relaxed) || description_due <= Instant::now())
        {
            description_due = lanes.next_tick(poll * POLLS_PER_DESCRIPTION);
            let now = lane.gate.pass(|| lanes.backend.describe(slot)).ok();
            if let Some(changed) = now.filter(|now| Some(now) != described.as_ref()) {
                lanes.reporter.send(&Observation::Described(Box::new(changed.clone())));
                described = Some(changed);
            }
        }
        lanes.wait_for_next_poll();
    }
}

/// Asks the driver for its words on each code that is new since `explained`.
fn explain_codes(lanes: &Lanes, slot: Slot, explained: &mut Vec<FaultCode>) {
    let lane = &lanes.chips[&slot];
    let codes = lane.codes.lock().unwrap_or_else(PoisonError::into_inner).clone();
    for &code in codes.iter().filter(|code| !explained.contains(code)) {
        if let Some((id, text)) =
            lanes.id(slot).zip(lane.gate.pass(|| lanes.backend.fault_text(slot, code)))
        {
            lanes.reporter.send(&Observation::FaultText(id, code, text));
        }
    }
    *explained = codes;
}
