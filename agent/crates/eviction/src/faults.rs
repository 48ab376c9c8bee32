//! Whether each faulty chip has been so for long enough, and on good enough evidence, to evict.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_agent_model::{
    Cause, ChipView, Confirmation, DriverState, Hold, Impact, Moment, Snapshot, abridged,
};
use npu_hal::DeviceId;

/// Says how recently the driver has reported a chip's cause.
pub type Confirm<'a> = &'a dyn Fn(&DeviceId, &Cause) -> Confirmation;

/// The chips that work must leave.
pub type FaultyChips = BTreeMap<DeviceId, Fault>;

pub struct Fault {
    pub code: String,
    pub meaning: String,
    pub urgency: Urgency,
}

#[derive(Clone, PartialEq)]
pub enum Urgency {
    Due,
    Delayed(Moment),
    Held(Hold),
}

impl Urgency {
    /// Of several, the lowest counts.
    pub fn rank(&self) -> u8 {
        match self {
            Self::Due => 0,
            Self::Delayed(_) => 1,
            Self::Held(Hold::Unconfirmed) => 2,
            Self::Held(_) => 3,
        }
    }
}

#[derive(Default)]
pub struct Delays {
    /// When the driver first confirmed a fault. The entry stays for as long as work must leave the
    /// chip, so faults that take turns do not start the delay again.
    began: BTreeMap<DeviceId, Moment>,
}

impl Delays {
    pub fn advance(
        &mut self,
        snapshot: &Snapshot,
        confirm: Confirm,
        delay: Duration,
        now: Moment,
    ) -> FaultyChips {
        let earlier = std::mem::take(&mut self.began);
        let mut faulty = FaultyChips::new();
        for chip in snapshot.chips.iter().filter(|chip| chip.must_leave()) {
            let id = &chip.device.id;
            let causes = confirmed_causes(snapshot, chip, confirm);
            let is_reported = causes.iter().any(|(_, how)| matches!(how, Confirmation::At(_)));
            let is_from_driver = causes.iter().any(|(_, how)| *how != Confirmation::Adopted);
            let began = earlier.get(id).copied().or(is_reported.then_some(now));
            if let Some(began) = began.filter(|_| is_from_driver && snapshot.pause.is_none()) {
                self.began.insert(id.clone(), began);
            }
            let due = began.unwrap_or(now) + delay;
            let faults = causes.into_iter().map(|(cause, how)| {
                let urgency = match how {
                    _ if snapshot.pause.is_some() => Urgency::Held(Hold::Paused),
                    // A report from before the end of the delay would not show that the fault lasted.
                    Confirmation::At(reported) if reported >= due => Urgency::Due,
                    Confirmation::At(_) => Urgency::Delayed(due),
                    Confirmation::Cleared => Urgency::Held(Hold::Cleared),
                    Confirmation::Stale => Urgency::Held(Hold::Unconfirmed),
                    Confirmation::Adopted => Urgency::Held(Hold::Adopted),
                };
                let code = cause.coded().map_or_else(|| cause.kind().to_owned(), |(code, _)| code);
                Fault { code, meaning: abridged(&cause.to_string()), urgency }
            });
            if let Some(fault) = faults.min_by_key(|fault| fault.urgency.rank()) {
                faulty.insert(id.clone(), fault);
            }
        }
        faulty
    }
}

/// The causes that make work leave a chip, worst first.
fn confirmed_causes<'a>(
    snapshot: &Snapshot,
    chip: &'a ChipView,
    confirm: Confirm,
) -> Vec<(&'a Cause, Confirmation)> {
    let driver_open = is_driver_open(snapshot, chip);
    let reasons = chip.reasons.iter().filter(|reason| reason.impact == Impact::Evict);
    let causes = reasons.map(|reason| match confirm(&chip.device.id, &reason.cause) {
        Confirmation::At(_) if !driver_open => (&reason.cause, Confirmation::Stale),
        how => (&reason.cause, how),
    });
    causes.collect()
}

pub fn is_driver_open(snapshot: &Snapshot, chip: &ChipView) -> bool {
    let driver = snapshot.drivers.get(&chip.device.backend);
    driver.is_some_and(|driver| driver.state == DriverState::Open)
}
