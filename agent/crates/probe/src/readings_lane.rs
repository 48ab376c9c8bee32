//! One chip's regular readings, and its full description.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::time::Instant;

use npu_hal::{FaultCode, Group, Quantity, Slot};

use super::lanes::Lanes;
use npu_agent_model::Observation;

const POLLS_PER_DESCRIPTION: u32 = 60;
const POLLS_TO_RECHECK_LINK: u32 = 5;

pub fn run(lanes: &Lanes, slot: Slot) {
    lanes.wait_for_service();
    let (lane, poll) = (&lanes.chips[&slot], lanes.timing.poll_interval);
    let id = &lane.device.wait().id;
    let schedule =
        lanes.timing.schedule().into_iter().filter(|(group, _)| *group != Group::Processes);
    let mut groups: Vec<_> =
        schedule.map(|(group, period)| (group, period, Instant::now())).collect();
    let (mut described, mut description_due) = (None, Instant::now());
    let (mut link, mut explained) = (None, Vec::new());
    loop {
        let mut recheck_link = lane.stirred.swap(false, Ordering::Relaxed);
        for (group, period, due) in groups.iter_mut().filter(|(.., due)| *due <= Instant::now()) {
            let sample = lanes.sample(slot, *group);
            if *group == Group::Network {
                // A link is most likely to change again just after it has.
                let before = std::mem::replace(&mut link, sample.get(Quantity::LinkUp));
                recheck_link |= link != before && link == Some(0.0);
            }
            lanes
                .reporter
                .report(&Observation::Sample(id.clone(), *group, sample), described.is_none());
            *due = lanes.next_tick(*period);
        }
        for (.., due) in
            groups.iter_mut().filter(|(group, ..)| *group == Group::Network && recheck_link)
        {
            *due = (Instant::now() + poll * POLLS_TO_RECHECK_LINK).min(*due);
        }
        explain_codes(lanes, slot, &mut explained);
        if lane.outdated.swap(false, Ordering::Relaxed) || description_due <= Instant::now() {
            description_due = lanes.next_tick(poll * POLLS_PER_DESCRIPTION);
            let now = lanes.read(slot, || lanes.backend.describe(slot)).ok();
            if now.is_none() {
                // It fails if the address reaches another chip, which a healthy one's polls never show.
                let _ = lanes.resolve(slot);
            }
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
            lanes.id(slot).zip(lanes.read(slot, || lanes.backend.fault_text(slot, code)))
        {
            lanes.reporter.send(&Observation::FaultText(id, code, text));
        }
    }
    *explained = codes;
}
