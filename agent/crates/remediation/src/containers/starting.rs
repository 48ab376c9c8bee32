//! Decides when a stopped container is started again.

use npu_agent_model::{Cause, ContainerAction, Impact, Reason, Timestamp};
use npu_hal::DeviceId;

use super::tracked::Tracked;
use super::{Containers, HostFacts, find};
use crate::acceptance::delays_test;

impl Containers {
    /// A start need not be stored first: a container that has run since is never started again.
    pub(super) fn start_due(&mut self, host: &HostFacts, now: Timestamp) {
        let in_round = self.round.is_some();
        self.update(now, |tracked| tracked.advance(in_round, now.at));
        let mut orders = Vec::new();
        for index in 0..self.tracked.len() {
            let wait = self.why_not_yet(&self.tracked[index], host, now);
            let tracked = &mut self.tracked[index];
            if wait.is_none() {
                orders.extend(tracked.order_start(&self.timing, now.at));
            }
            tracked.waits_for = wait;
        }
        if !orders.is_empty() {
            self.order(ContainerAction::Start, orders, None);
        }
    }

    fn why_not_yet(&self, tracked: &Tracked, host: &HostFacts, now: Timestamp) -> Option<String> {
        if !tracked.is_stopped() {
            return None;
        }
        if let Some(refusal) = &self.refusal {
            return Some(refusal.clone());
        }
        let listing = self.current_listing(now.at);
        let Some(container) = listing.and_then(|listing| find(listing, &tracked.key)) else {
            let error = listing.and_then(|listing| listing.error.as_deref());
            return Some(format!("waiting for its runtime: {}", error.unwrap_or("no listing yet")));
        };
        // It only needs its restart policy back.
        if container.running {
            return None;
        }
        if let Some(round) = &self.round
            && tracked.chips().keys().any(|chip| round.group.contains(chip))
        {
            return Some(format!("waiting for the reset of {}", round.target));
        }
        tracked.chips().iter().find_map(|(chip, tolerated)| unfit(chip, tolerated, host))
    }
}

/// Why the chip cannot have its container back. A reason that let the container run before, such as
/// a cordon, does not count.
fn unfit(chip: &DeviceId, tolerated: &[String], host: &HostFacts) -> Option<String> {
    let Some(reasons) = host.reasons.get(chip) else {
        return Some(format!("waiting for {chip}, which is not known"));
    };
    let is_tolerated = |reason: &Reason| {
        reason.impact == Impact::Withhold
            && tolerated.iter().any(|kind| kind == reason.cause.kind())
    };
    // Such a reason also keeps the chip's test from starting, so a wait for that would never end.
    let test_cannot_start = reasons.iter().any(|it| is_tolerated(it) && delays_test(&it.cause));
    let reason = reasons.iter().find(|reason| match reason.cause {
        // The container's work and the test would disturb each other.
        Cause::Testing(_) => true,
        Cause::Untested(_) if test_cannot_start => false,
        _ => reason.impact > Impact::Report && !is_tolerated(reason),
    })?;
    Some(format!("waiting for {chip}: {}", reason.cause))
}
